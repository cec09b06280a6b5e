"""`tff.simulation.datasets.shakespeare`: lines of plays, with a client for each role."""

import tensorflow as tf

from fedra.compat import missing_names
from fedra.compat.tff.simulation.datasets import client_data, sql
from fedra.paths import FilePath

__all__ = ["load_data"]
__getattr__ = missing_names.getattr_for(__name__)


def load_data(cache_dir: FilePath | None = None) -> tuple[client_data.ClientData, ...]:
    """The training and the test clients, from a file that is already in `cache_dir` or `~/.tff`."""
    specs = {"snippets": tf.TensorSpec([], tf.string)}
    return sql.load_downloaded("shakespeare", cache_dir, specs)
