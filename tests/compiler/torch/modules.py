"""Small PyTorch modules for the compiler's tests."""

import numpy as np
import torch
from torch import nn


class Residual(nn.Module):
    """A network for 8 by 8 images, with a branch, normalization, pooling and dropout."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(True))
        self.branch = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(72, 10))

    def forward(self, x):
        x = self.stem(x)
        return self.head((x + self.branch(x)).relu())


class Apply(nn.Module):
    """A function of some submodules and an input."""

    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(*self.parts, x)


def with_statistics(module):
    """Gives each normalization other statistics and scales than the ones that change nothing."""
    for inner in module.modules():
        if isinstance(inner, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in (inner.running_mean, inner.weight, inner.bias):
                nn.init.normal_(tensor)
            nn.init.uniform_(inner.running_var, 0.5, 2)
    return module


def eager(module, x):
    with torch.no_grad():
        return module.eval()(torch.from_numpy(x)).numpy()


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()
