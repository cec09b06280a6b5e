"""MOON (Li, He and Song, 2021): a contrastive term on the representations of three models.

It draws a client's representation of each row toward the global model's, and away from that of the
client's own model of the round before.
"""

import setting
import torch
from torch.nn import functional

import fedra as fd


def loss_with_representation(module, batch):
    x, y = batch
    representation = module.body(x)
    scores = module.head(representation)
    accuracy = (scores.argmax(1) == y).float().mean()
    return functional.cross_entropy(scores, y), {"accuracy": accuracy}, representation


def algorithm(module, mu=1.0, temperature=0.5, learning_rate=0.1):
    def contrast(trainable, outputs, references):
        similarities = [functional.cosine_similarity(outputs, other) for other in references]
        return -mu * (torch.stack(similarities) / temperature).log_softmax(0)[0].mean()

    def client_update(trainer, weights, previous, data, seed):
        update = trainer.train(
            weights, data, seed, penalty=contrast, references=[weights, previous]
        )
        return update.replace(state=update.weights)

    return fd.learning.Process(
        fd.learning.from_torch(module, batch_loss=loss_with_representation),
        client_update,
        client_optimizer=fd.learning.sgd(learning_rate),
        client_state=lambda weights: weights,
    )


if __name__ == "__main__":
    setting.run(algorithm(setting.network()), setting.clients())
