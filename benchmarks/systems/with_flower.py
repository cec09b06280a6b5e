import functools

from benchmarks.systems import flower_rounds


@functools.cache
def _epoch_of(workload):
    """A local epoch as one graph."""
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    model, size = workload.keras_model(keras), workload.batch_size
    specs = [tf.TensorSpec(weight.shape) for weight in model.weights]
    given = tf.TensorSpec(model.inputs[0].shape, model.inputs[0].dtype)

    @tf.function(input_signature=[specs, given, tf.TensorSpec([None], "int32")])
    def epoch(weights, inputs, labels):
        for first in tf.range(tf.size(labels), delta=size):
            x, y = inputs[first : first + size], labels[first : first + size]
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                y, model.stateless_call(weights, [], x)[0]
            )
            steps = tf.gradients(tf.reduce_mean(losses) * workload.learning_rate, weights)
            weights = [
                tf.reshape(weight - step, weight.shape)
                for weight, step in zip(weights, steps, strict=True)
            ]
        return weights

    return lambda *arguments: [weight.numpy() for weight in epoch(*arguments)]


def train(workload, stopwatch):
    return flower_rounds.run(workload, stopwatch, workload.initial_weights(), _epoch_of)
