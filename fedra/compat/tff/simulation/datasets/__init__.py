"""`tff.simulation.datasets`: a `tf.data.Dataset` for each client, from memory, code or SQLite."""

from fedra.compat import missing_names
from fedra.compat.tff.simulation.datasets import cifar100, emnist, shakespeare
from fedra.compat.tff.simulation.datasets.client_data import ClientData, TestClientData
from fedra.compat.tff.simulation.datasets.sql import SqlClientData, load_and_parse_sql_client_data

__all__ = [
    "ClientData",
    "SqlClientData",
    "TestClientData",
    "cifar100",
    "emnist",
    "load_and_parse_sql_client_data",
    "shakespeare",
]
__getattr__ = missing_names.getattr_for(__name__)
