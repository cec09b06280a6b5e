"""FedNova (Wang et al., 2020): a client that takes more steps gets no more say for that.

Each client sends its mean change for a step. The server averages those, and takes as many such
steps as the clients did on average.
"""

import setting

import fedra as fd


@fd.array_computation
def normalized(change, batches, examples):
    steps = batches.astype(change[0].dtype)
    return tuple(x / steps for x in change), examples * steps


def client_update(trainer, weights, state, data, seed):
    update = trainer.train(weights, data, seed)
    change, weighted_steps = normalized(update.change, update.totals.batches, trainer.examples)
    return update.replace(change=change, extras=weighted_steps)


def server_update(received):
    steps = received.extras / received.weight
    return {"change": tuple(steps * x for x in received.change), "metrics": {"steps": steps}}


def algorithm(model, learning_rate=0.1):
    optimizer = fd.learning.sgd(learning_rate)
    return fd.learning.Process(
        model, client_update, client_optimizer=optimizer, server_update=server_update
    )


if __name__ == "__main__":
    setting.run(algorithm(setting.model()), setting.clients(), local_steps=(2, 30))
