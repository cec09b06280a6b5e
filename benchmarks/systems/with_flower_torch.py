import functools

import torch

from benchmarks.systems import flower_rounds, with_plain_torch


@functools.cache
def _epoch_of(workload):
    torch.set_num_threads(1)
    module = workload.torch_model(torch)
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(trained, workload.learning_rate)

    def epoch(weights, inputs, labels):
        torch._foreach_copy_([x.data for x in trained], list(map(torch.from_numpy, weights)))
        client = torch.from_numpy(inputs), torch.from_numpy(labels).long()
        with_plain_torch.take_steps(module, optimizer, client, workload.batch_size)
        return [weight.data.numpy() for weight in trained]

    return epoch


def train(workload, stopwatch):
    module = workload.torch_model(torch)
    weights = [weight.data for weight in module.parameters() if weight.requires_grad]
    trained = flower_rounds.run(workload, stopwatch, [x.numpy() for x in weights], _epoch_of)
    torch._foreach_copy_(weights, list(map(torch.from_numpy, trained)))
    return workload.weights_of(module)
