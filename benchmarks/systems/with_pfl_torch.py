import torch
from pfl.model.pytorch import PyTorchModel

from benchmarks.systems import pfl_rounds


def train(workload, stopwatch):
    clients = [(torch.from_numpy(x), torch.from_numpy(y).long()) for x, y in workload.clients()]
    module = workload.torch_model(torch)
    module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x), y)
    module.metrics = lambda *_, **__: {}
    stopwatch.start()
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0))
    pfl_rounds.run(workload, stopwatch, clients, model)
    return workload.weights_of(module)
