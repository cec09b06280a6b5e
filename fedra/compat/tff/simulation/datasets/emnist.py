"""`tff.simulation.datasets.emnist`: handwritten characters, with a client for each writer."""

import tensorflow as tf

from fedra.compat import missing_names
from fedra.compat.tff.simulation.datasets import client_data, sql
from fedra.paths import FilePath

__all__ = ["load_data"]
__getattr__ = missing_names.getattr_for(__name__)


def load_data(
    only_digits: bool = True, cache_dir: FilePath | None = None
) -> tuple[client_data.ClientData, ...]:
    """The training and the test clients, from a file that is already in `cache_dir` or `~/.tff`."""
    specs = {"label": tf.TensorSpec([], tf.int32), "pixels": tf.TensorSpec([28, 28], tf.float32)}
    return sql.load_downloaded(
        "emnist_all", cache_dir, specs, "digits_only_" if only_digits else "all_"
    )
