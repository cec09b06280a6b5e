"""From federated training of a PyTorch module to an int8 ExecuTorch file, on Fashion-MNIST.

    python examples/torch_int8_on_workers.py

It trains a small residual network on the rows that two workers hold, calibrates it there, compiles
it for XNNPACK, and has the workers score that very file on rows that were in neither step.
"""

import argparse
from pathlib import Path

import fashion_sites
import torch
from torch import nn

import fedra as fd

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rounds", type=int, default=30)
parser.add_argument("--examples", type=int, default=60_000, help="the most to take of each split")
parser.add_argument(
    "--out", type=Path, default=Path("torch_int8_on_workers"), help="a folder for results"
)
options = parser.parse_args()


def convolution(inputs, outputs, stride=1):
    layer = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """Halves the image, and adds a residual branch."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.down, self.branch = convolution(inputs, outputs, 2), convolution(outputs, outputs)

    def forward(self, x):
        x = self.down(x).relu()
        return (x + self.branch(x)).relu()


torch.manual_seed(0)
module = nn.Sequential(
    Block(1, 16),
    Block(16, 32),
    Block(32, 64),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(64, 10),
)
process = fd.learning.fed_avg(
    module, loss=nn.functional.cross_entropy, client_optimizer=fd.learning.sgd(0.1)
)

with fashion_sites.connect(options.out, options.examples, shape=(1, 28, 28)) as runtime:
    train, test = fd.held("train"), fd.held("test").select(x="x", y="y").batch(100)
    history = fd.learning.fit(
        process, train.select("x", "y"), rounds=options.rounds, batch_size=20, clients_per_round=6
    )
    module.load_state_dict(process.weights(history.state))

    images = "float32[?,1,28,28]"
    exact = fd.compiler.compile(
        module, options.out / "float32.pte", backend="executorch", input_type=images
    )
    small = fd.compiler.compile(
        module,
        options.out / "int8.pte",
        backend="executorch",
        data=train.select("x").sample(4, seed=0),
        config=fd.compiler.Config(debug_dir=options.out / "debug"),
    )
    for name, computation, size in [
        ("float32", fd.torch_computation(images)(module.eval().forward), exact.size),
        ("int8", fd.from_model(small.path), small.size),
    ]:
        accuracy, backends = fashion_sites.score(runtime, computation, test)
        print(f"{name}: {size} bytes, accuracy {accuracy:.2%}, with {backends}")
print(small.subgraphs[0])
print(f"The calibration report is {options.out / 'debug' / 'report.html'}")
