"""A computation that aborts the process at any client that has a negative number."""

import tensorflow as tf

import fedra as fd


@fd.tf_computation("int64[?]")
def _sum_or_abort(numbers):
    def abort():
        with tf.control_dependencies([tf.raw_ops.Abort(exit_without_error=True)]):
            return tf.constant(0, tf.int64)

    return tf.cond(tf.reduce_any(numbers < 0), abort, lambda: tf.reduce_sum(numbers))


@fd.federated_computation("{int64[?]}@CLIENTS")
def total_or_abort(numbers):
    return fd.federated_sum(fd.federated_map(_sum_or_abort, numbers))
