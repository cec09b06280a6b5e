import tensorflow as tf
from pfl.aggregate import simulate, weighting
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import dataset, federated_dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.tensorflow import TFModel

from benchmarks.workloads import LEARNING_RATE


def train(workload, stopwatch):
    class Lap(TrainingProcessCallback):
        def after_central_iteration(self, *args, **kwargs):
            stopwatch.lap()
            return False, Metrics()

    clients = workload.clients()
    order = (id_ for round_ in range(workload.rounds + 1) for id_ in workload.cohort(round_))
    population = federated_dataset.FederatedDataset(
        lambda id_: dataset.Dataset(clients[id_]), order.__next__
    )
    stopwatch.start()
    model, sgd = workload.keras_model(tf.keras), tf.keras.optimizers.SGD
    model.compile(sgd(), tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    FederatedAveraging().run(
        # It evaluates in its first round whatever the frequency, and that round is not counted.
        NNAlgorithmParams(workload.rounds, workload.rounds + 1, workload.cohort_size, None),
        simulate.SimulatedBackend(population, None, [weighting.WeightByDatapoints()]),
        TFModel(model, {}, central_optimizer=sgd(1.0)),
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=LEARNING_RATE,
            local_batch_size=workload.batch_size,
        ),
        NNEvalHyperParams(local_batch_size=None),
        [Lap()],
        send_metrics_to_platform=False,
    )
    return model.get_weights()
