import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from benchmarks.workloads import vectors_to_clip


def train(workload, stopwatch):
    clients = [
        tf.data.Dataset.from_tensor_slices(own).batch(workload.batch_size)
        for own in workload.clients()
    ]
    stopwatch.start()

    def model():
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return tff.learning.models.from_keras_model(
            workload.keras_model(tf.keras), loss, clients[0].element_spec
        )

    # Whichever of its two loops is the faster for the model.
    loop = "DATASET_REDUCE" if workload.name == "cnn" else "DATASET_ITERATOR"
    process = tff.learning.algorithms.build_weighted_fed_avg(
        model,
        tff.learning.optimizers.build_sgdm(workload.learning_rate),
        loop_implementation=tff.learning.LoopImplementation[loop],
    )
    start = tff.learning.models.ModelWeights(workload.initial_weights(), [])
    state = process.set_model_weights(process.initialize(), start)
    for round_ in range(workload.rounds):
        state = process.next(state, [clients[id_] for id_ in workload.cohort(round_)]).state
        stopwatch.lap()
    return process.get_model_weights(state).trainable


def small_calls():
    increment, vectors = tff.tensorflow.computation(lambda n: n + 1, np.int32), vectors_to_clip()
    clip = tff.tensorflow.computation(lambda v: tf.clip_by_norm(v, 1.0))

    @tff.federated_computation(tff.FederatedType(tff.TensorType(np.float32, [100]), tff.CLIENTS))
    def clipped_mean(values):
        return tff.federated_mean(tff.federated_map(clip, values))

    return lambda: increment(1), lambda: clipped_mean(vectors)
