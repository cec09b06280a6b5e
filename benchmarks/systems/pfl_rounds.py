"""pfl's simulation in one process, for a model of either framework."""

from pfl.aggregate import simulate, weighting
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import dataset, federated_dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics


def run(workload, stopwatch, clients, model):
    class Lap(TrainingProcessCallback):
        def after_central_iteration(self, *args, **kwargs):
            stopwatch.lap()
            return False, Metrics()

    order = (id_ for round_ in range(workload.rounds + 1) for id_ in workload.cohort(round_))
    population = federated_dataset.FederatedDataset(
        lambda id_: dataset.Dataset(clients[id_]), order.__next__
    )
    FederatedAveraging().run(
        # It evaluates in its first round whatever the frequency, and that round is not counted.
        NNAlgorithmParams(workload.rounds, workload.rounds + 1, workload.cohort_size, None),
        simulate.SimulatedBackend(population, None, [weighting.WeightByDatapoints()]),
        model,
        NNTrainHyperParams(
            local_num_epochs=1,
            local_learning_rate=workload.learning_rate,
            local_batch_size=workload.batch_size,
        ),
        NNEvalHyperParams(local_batch_size=None),
        [Lap()],
        send_metrics_to_platform=False,
    )
