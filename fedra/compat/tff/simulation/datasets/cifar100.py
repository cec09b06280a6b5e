"""`tff.simulation.datasets.cifar100`: small colour images, split among simulated clients."""

import tensorflow as tf

from fedra.compat import missing_names
from fedra.compat.tff.simulation.datasets import client_data, sql
from fedra.paths import FilePath

__all__ = ["load_data"]
__getattr__ = missing_names.getattr_for(__name__)


def load_data(cache_dir: FilePath | None = None) -> tuple[client_data.ClientData, ...]:
    """The training and the test clients, from a file that is already in `cache_dir` or `~/.tff`."""
    specs = {
        "coarse_label": tf.TensorSpec([], tf.int64),
        "image": tf.TensorSpec([32, 32, 3], tf.uint8),
        "label": tf.TensorSpec([], tf.int64),
    }
    return sql.load_downloaded("cifar100", cache_dir, specs)
