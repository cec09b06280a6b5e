"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence) for the other examples."""

import gzip
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))


def load(split):
    """Images as float32[n,28,28,1] from 0 to 1, and int32 labels, of "train" or "t10k"."""
    pixels = _bytes_of(f"{split}-images-idx3-ubyte.gz", header=16).reshape(-1, 28, 28, 1)
    labels = _bytes_of(f"{split}-labels-idx1-ubyte.gz", header=8)
    return pixels.astype(np.float32) / 255, labels.astype(np.int32)


def _bytes_of(name, header):
    if not (FOLDER / name).exists():
        raise SystemExit(
            f"{FOLDER / name} is missing. Install the Debian package dataset-fashion-mnist, "
            "or set FASHION_MNIST_DIR."
        )
    return np.frombuffer(gzip.decompress((FOLDER / name).read_bytes()), np.uint8, offset=header)
