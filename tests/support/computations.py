"""Small computations that many tests run."""

import tensorflow as tf

import fedra as fd


@fd.federated_computation("{int32}@CLIENTS")
def total(values):
    return fd.federated_sum(values)


@fd.tf_computation("int64[?]")
def add_rows(rows):
    return tf.reduce_sum(rows)


@fd.federated_computation("{int64[?]}@CLIENTS")
def total_of_rows(rows):
    return fd.federated_sum(fd.federated_map(add_rows, rows))


@fd.tf_computation("float64")
def busy_for(seconds):
    deadline = tf.timestamp() + seconds
    while tf.timestamp() < deadline:
        pass
    return 1


@fd.federated_computation("{float64}@CLIENTS")
def count_slowly(seconds):
    """Keeps each client busy for as long as it says."""
    return fd.federated_sum(fd.federated_map(busy_for, seconds))


def identity(type_):
    return fd.federated_computation(lambda x: x, type_)


def through_clients(member):
    """Passes each client's value through a leaf, and returns them all."""
    leaf = fd.tf_computation(lambda x: x, member)
    return fd.federated_computation(
        lambda x: fd.federated_map(leaf, x), fd.FederatedType(member, fd.CLIENTS)
    )
