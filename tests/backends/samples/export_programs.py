"""Writes the .pte files of this folder: `python -m tests.backends.samples.export_programs`."""

from pathlib import Path

import torch
from executorch import exir
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

from tests.backends import models


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w1, self.b1, self.w2 = map(torch.tensor, (models.W1, models.B1, models.W2))

    def forward(self, x):
        return torch.softmax(torch.relu(x @ self.w1 + self.b1) @ self.w2, 1)


class ConvNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = torch.nn.Parameter(
            torch.tensor(models.KERNEL).permute(3, 2, 0, 1).contiguous()
        )
        self.bias = torch.nn.Parameter(torch.tensor(models.KERNEL_BIAS))
        self.head = torch.nn.Parameter(torch.tensor(models.HEAD))

    def forward(self, x):
        features = torch.relu(torch.conv2d(x.reshape(-1, 1, 8, 8), self.kernel, self.bias))
        return torch.max_pool2d(features, 2, 2).permute(0, 2, 3, 1).reshape(-1, 36) @ self.head


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([10.0]))

    def forward(self, x):
        return self.total.add_(x) * 1


def write(name, module, example, *, sizes=None, partitioner=None, passes=()):
    exported = torch.export.export(module, (torch.tensor(example),), dynamic_shapes=sizes)
    edge = exir.to_edge_transform_and_lower(exported, partitioner=partitioner)
    program = edge.to_executorch(exir.ExecutorchBackendConfig(passes=list(passes)))
    Path(__file__).with_name(f"{name}.pte").write_bytes(program.buffer)


if __name__ == "__main__":
    write("mlp", Mlp(), models.ROWS, sizes=[{0: torch.export.Dim("rows", max=64)}])
    write("conv_net", ConvNet(), models.IMAGES, partitioner=[XnnpackPartitioner()])
    write("counter", Counter(), [1.0], passes=[InitializedMutableBufferPass(["total"])])
