import torch

import fedra as fd


def train(workload, stopwatch):
    data, module = fd.ClientData(workload.clients()), workload.torch_model(torch)
    stopwatch.start()
    process = fd.learning.fed_avg(
        module,
        loss=torch.nn.functional.cross_entropy,
        client_optimizer=fd.learning.sgd(workload.learning_rate),
    )
    state = process.initialize()
    for round_ in range(workload.rounds):
        cohort = data.subset(workload.cohort(round_))
        state, _ = process.next(state, cohort.batch(workload.batch_size))
        stopwatch.lap()
    module.load_state_dict(process.weights(state))
    return workload.weights_of(module)
