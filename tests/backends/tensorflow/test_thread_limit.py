"""The limit calls into TensorFlow's C++ library, and would silently do nothing if that changed."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensorflow as tf

from fedra.backends.tensorflow import thread_limit


def test_tensorflow_takes_the_limit_for_the_calling_thread_only():
    read_limit = thread_limit._symbol_named("_ZN10tensorflow26GetPerThreadMaxParallelismEv")
    before = read_limit()

    def limited(count):
        thread_limit.limit_threads(count)
        return read_limit()

    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(limited, [None, 3])) == [thread_limit._UNLIMITED, 3]
    assert read_limit() == before


def test_a_session_with_one_thread_has_its_own_pool_and_later_ones_share_again():
    def threads_started(has_one_thread):
        before = set(Path("/proc/self/task").iterdir())
        config = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=-1)
        with thread_limit.open_session(tf.Graph(), config, has_one_thread):
            return len(set(Path("/proc/self/task").iterdir()) - before)

    _, shared, own, shared_again = map(threads_started, [False, False, True, False])
    assert own - 1 == shared == shared_again
