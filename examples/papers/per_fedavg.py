"""Per-FedAvg (Fallah, Mokhtari and Ozdaglar, 2020): a model that is good after one local step.

This is the paper's Hessian-free form. Each step needs three independent batches, which are here the
thirds of one. So give it batches of one size, with `drop_remainder=True`.
"""

import setting

import fedra as fd


@fd.array_computation
def thirds(batch):
    x, y = batch
    return tuple((x[start::3], y[start::3]) for start in range(3))


def algorithm(model, alpha=0.05, beta=0.1, delta=0.001):
    def meta_gradient(gradient_at, weights, batch):
        first, second, third = thirds(batch)
        adapted = weights - alpha * gradient_at(weights, first)
        outer = gradient_at(adapted, second)
        ahead, behind = (gradient_at(weights + step * outer, third) for step in (delta, -delta))
        return outer - alpha * (ahead - behind) / (2 * delta)

    def client_update(trainer, weights, state, data, seed):
        adapted = trainer.train(weights, data, seed, steps=1, optimizer=fd.learning.sgd(alpha))
        metrics = {"adapted_loss": trainer.evaluate(adapted.weights, data)["loss"]}
        return trainer.train(weights, data, seed, gradient=meta_gradient).replace(metrics=metrics)

    return fd.learning.Process(
        model,
        client_update,
        client_optimizer=fd.learning.sgd(beta),
        aggregator=fd.aggregators.mean(weighted=False),
    )


if __name__ == "__main__":
    setting.run(algorithm(setting.model()), setting.clients(), 50, drop_remainder=True)
