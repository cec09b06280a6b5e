"""IFCA (Ghosh, Chung, Yin and Ramchandran, 2020): the server keeps a model for each cluster.

Each client trains the one that fits it best, and the server averages each over those who chose it.
The models are the shared state, with a row for each in every tensor.
"""

import numpy as np
import setting

import fedra as fd


def algorithm(model, clusters=2, learning_rate=0.1):
    def first_models(weights):
        random = np.random.default_rng(0)
        return tuple(np.stack([random.permutation(x) for _ in range(clusters)]) for x in weights[0])

    pick = fd.array_computation(lambda models, number: tuple(x[number] for x in models))
    best = fd.array_computation(
        lambda losses: losses[0].__array_namespace__().stack(losses).argmin()
    )

    @fd.array_computation
    def for_cluster(number, change):
        is_own = [(number == each).astype(change[0].dtype) for each in range(clusters)]
        return tuple((own, tuple(own * x for x in change)) for own in is_own)

    def client_update(trainer, weights, state, data, seed):
        def cluster(number):
            return fd.learning.Weights(pick(trainer.shared, number), weights.non_trainable)

        number = best([trainer.evaluate(cluster(each), data)["loss"] for each in range(clusters)])
        update = trainer.train(cluster(number), data, seed)
        return update.replace(change=None, extras=for_cluster(number, update.change))

    def server_update(received):
        xp = received.weight.__array_namespace__()
        means = [[x / xp.maximum(count, 1) for x in sums] for count, sums in received.extras]
        moved = (x + xp.stack(rows) for x, *rows in zip(received.shared, *means, strict=True))
        return {"shared": tuple(moved)}

    parts = {"shared_state": first_models, "server_update": server_update}
    optimizer = fd.learning.sgd(learning_rate)
    return fd.learning.Process(model, client_update, client_optimizer=optimizer, **parts)


if __name__ == "__main__":
    process = algorithm(setting.model())
    train, test = setting.clients(100, lambda client, x, y: (x, 9 - y if client % 2 else y))
    state = fd.learning.fit(process, train, rounds=30, batch_size=10).state
    models = [fd.learning.Weights(own, ()) for own in zip(*state.shared, strict=True)]
    scores = [process.evaluation.per_client(own, test.batch(99)) for own in models]
    each = [max(own["accuracy"] for own in client) for client in zip(*scores, strict=True)]
    print(f"Accuracy: {np.mean(each):.0%} at the mean client, and {min(each):.0%} at the worst")
