"""Classifies Fashion-MNIST with a program that was written for TensorFlow Federated 0.87.

It runs there too, with `import tensorflow_federated as tff` in place of the import from Fedra.
"""

import collections

import fashion_mnist
import tensorflow as tf

from fedra.compat import tff

CLIENTS, IMAGES_PER_CLIENT = 10, 100
ROUNDS, EPOCHS, BATCH_SIZE = 10, 5, 20


def load_clients(split, clients=CLIENTS, size=IMAGES_PER_CLIENT):
    """Clients of unequal sizes, with the fields of TFF's federated EMNIST."""
    images, labels = fashion_mnist.load(split)
    rows = {f"shop{n}": slice(n * size, (n + 1) * size - n % 7) for n in range(clients)}
    return tff.simulation.datasets.TestClientData(
        {
            name: collections.OrderedDict(label=labels[own], pixels=images[own, :, :, 0])
            for name, own in rows.items()
        }
    )


def to_batches(dataset, epochs=EPOCHS):
    def flatten(batch):
        return collections.OrderedDict(
            x=tf.reshape(batch["pixels"], [-1, 784]), y=tf.reshape(batch["label"], [-1, 1])
        )

    return dataset.repeat(epochs).shuffle(100, seed=1).batch(BATCH_SIZE).map(flatten).prefetch(10)


def batches_of(clients, epochs=EPOCHS):
    return [to_batches(clients.create_tf_dataset_for_client(x), epochs) for x in clients.client_ids]


def make_network():
    return tf.keras.Sequential(
        [
            tf.keras.Input([784]),
            tf.keras.layers.Dense(10, kernel_initializer="zeros"),
            tf.keras.layers.Softmax(),
        ]
    )


def main():
    train, test = batches_of(load_clients("train")), batches_of(load_clients("t10k"), epochs=1)

    def model_fn():
        return tff.learning.models.from_keras_model(
            make_network(),
            input_spec=train[0].element_spec,
            loss=tf.keras.losses.SparseCategoricalCrossentropy(),
            metrics=[tf.keras.metrics.SparseCategoricalAccuracy()],
        )

    training = tff.learning.algorithms.build_weighted_fed_avg(
        model_fn,
        client_optimizer_fn=tff.learning.optimizers.build_sgdm(learning_rate=0.02),
        server_optimizer_fn=tff.learning.optimizers.build_sgdm(learning_rate=1.0),
    )
    print(training.initialize.type_signature.formatted_representation())
    state = training.initialize()
    for round_number in range(1, ROUNDS + 1):
        result = training.next(state, train)
        state = result.state
        print(f"Round {round_number}:", described(result.metrics["client_work"]["train"]))

    weights = training.get_model_weights(state)
    evaluation = tff.learning.algorithms.build_fed_eval(model_fn)
    scored = evaluation.next(evaluation.set_model_weights(evaluation.initialize(), weights), test)
    print("Test:", described(scored.metrics["client_work"]["eval"]["current_round_metrics"]))

    network = make_network()
    weights.assign_weights_to(network)
    return network


def described(metrics):
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())


if __name__ == "__main__":
    main()
