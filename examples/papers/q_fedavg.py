"""q-FedAvg (Li, Sanjabi, Beirami and Smith, 2020): clients with a higher loss count for more.

The paper's step is the sum of F^q L (w - w_k) over the sum of h_k, where F is a client's loss at
the server's weights, and L is one over the learning rate.
"""

import setting

import fedra as fd


def algorithm(model, q=1.0, learning_rate=0.1):
    lipschitz = 1 / learning_rate

    @fd.array_computation
    def weight_and_curvature(loss, change):
        xp = loss.__array_namespace__()
        squared_norm = sum(xp.sum((lipschitz * x) ** 2) for x in change)
        return loss**q, q * loss ** (q - 1) * squared_norm + lipschitz * loss**q

    def client_update(trainer, weights, state, data, seed):
        update = trainer.train(weights, data, seed)
        loss = trainer.evaluate(weights, data)["loss"]
        weight, curvature = weight_and_curvature(loss, update.change)
        return update.replace(weight=weight, extras=curvature)

    def server_update(received):
        step = lipschitz * received.weight / received.extras
        return {"change": tuple(step * x for x in received.change)}

    optimizer = fd.learning.sgd(learning_rate)
    return fd.learning.Process(
        model, client_update, client_optimizer=optimizer, server_update=server_update
    )


if __name__ == "__main__":
    setting.run(algorithm(setting.model(), q=0.1), setting.clients(), 60)
