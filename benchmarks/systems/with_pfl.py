import tensorflow as tf
from pfl.model.tensorflow import TFModel

from benchmarks.systems import pfl_rounds


def train(workload, stopwatch):
    clients = workload.clients()
    stopwatch.start()
    model, sgd = workload.keras_model(tf.keras), tf.keras.optimizers.SGD
    model.compile(sgd(), tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    pfl_rounds.run(workload, stopwatch, clients, TFModel(model, {}, central_optimizer=sgd(1.0)))
    return model.get_weights()
