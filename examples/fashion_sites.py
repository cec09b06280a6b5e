"""Two workers that hold Fashion-MNIST and score models on it, for the examples that compile."""

import asyncio
import contextlib

import fashion_mnist
import numpy as np

import fedra as fd

WORKERS, ROWS_PER_CLIENT = 2, 200


@contextlib.contextmanager
def connect(folder, examples, shape):
    """Starts workers with the datasets "train" and "test", whose images have this shape."""
    folder.mkdir(parents=True, exist_ok=True)
    splits = {"train": "train", "test": "t10k"}
    files = {name: _site_files(folder, split, examples, shape) for name, split in splits.items()}
    with (
        fd.launch_workers(WORKERS, data=files, client_column="client") as addresses,
        fd.connect(addresses) as runtime,
    ):
        yield runtime


def score(runtime, model, data):
    """The accuracy of a model, and the backends that the workers used. Only two counts travel."""

    @fd.array_computation
    def tally(counts, logits, labels):
        xp = logits.__array_namespace__()
        is_right = xp.argmax(logits, axis=1) == labels
        return counts + xp.stack([xp.count_nonzero(is_right), xp.count_nonzero(labels >= 0)])

    def at_client(batches):
        zero = np.zeros(2, np.int64)
        return fd.sequence_reduce(batches, zero, lambda n, batch: tally(n, model(batch.x), batch.y))

    @fd.federated_computation(f"{{<x={model.type_signature.parameter},y=int32[?]>*}}@CLIENTS")
    def count_right(data):
        return fd.federated_sum(fd.federated_map(at_client, data))

    result = asyncio.run(runtime.run(count_right, data))
    backends = {backend for stage in result.report.stages for backend in stage.backends}
    return result.value[0] / result.value[1], " and ".join(sorted(backends))


def _site_files(folder, split, examples, shape):
    """Stands in for the sites, which would have their files already."""
    x, y = (array[:examples] for array in fashion_mnist.load(split))
    client = np.arange(len(y)) // ROWS_PER_CLIENT
    paths = [folder / f"{split}-{worker}.npz" for worker in range(WORKERS)]
    for worker, path in enumerate(paths):
        own = client % WORKERS == worker
        np.savez(path, x=x[own].reshape(-1, *shape), y=y[own], client=client[own])
    return paths
