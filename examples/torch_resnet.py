"""Trains ResNet-18 (He, Zhang, Ren and Sun, 2016), in plain PyTorch, on Fashion-MNIST.

python examples/torch_resnet.py
python examples/torch_resnet.py --backends torch:device=cuda --examples 60000 --rounds 20
"""

import argparse
from pathlib import Path

import fashion_mnist
import torch
from torch import nn
from torch.nn import functional

import fedra as fd

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rounds", type=int, default=5)
parser.add_argument("--clients", type=int, default=4)
parser.add_argument("--examples", type=int, default=2048, help="how many images to train on")
parser.add_argument("--width", type=int, default=64, help="how many channels the first stage has")
parser.add_argument("--backends", help="the backends to prefer, such as torch:device=cuda")
parser.add_argument("--out", type=Path, default=Path("resnet18.pt"), help="a file for the weights")
options = parser.parse_args()


def convolution(inputs, outputs, size, stride=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    """Two convolutions, and a shortcut around them."""

    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs  # A block that doubles the channels halves the image.
        self.first = convolution(inputs, outputs, 3, stride)
        self.second = convolution(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x):
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


def resnet_18(width):
    channels = [width * factor for factor in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    return nn.Sequential(
        convolution(1, width, 7, stride=2),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(3, stride=2, padding=1),
        *map(Block, channels, channels[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(channels[-1], 10),
    )


def images(split, count):
    x, y = fashion_mnist.load(split)
    return x[:count].reshape(-1, 1, 28, 28), y[:count]


x, y = images("train", options.examples)
test_x, test_y = images("t10k", options.examples // 2)

torch.manual_seed(0)
model = resnet_18(options.width)
process = fd.learning.fed_avg(
    model,
    loss=functional.cross_entropy,
    metrics=["accuracy"],
    client_optimizer=fd.learning.sgd(0.01, momentum=0.9),
)
with fd.local(backends=options.backends):
    history = fd.learning.fit(
        process,
        fd.learning.partitions.iid((x, y), options.clients),
        rounds=options.rounds,
        batch_size=32,
        drop_remainder=True,  # Batch normalization needs more than a few rows.
        validation_data=fd.ClientData([(test_x, test_y)]),
    )
for row in history.rows:
    print(f"Round {row['round']}: loss {row['loss']:.3f}, test accuracy {row['val_accuracy']:.1%}")

model.load_state_dict(process.weights(history.state))
torch.save(model.state_dict(), options.out)
with torch.no_grad():
    predicted = model.eval()(torch.from_numpy(test_x)).argmax(1).numpy()
print(f"In plain PyTorch: test accuracy {(predicted == test_y).mean():.1%}")
