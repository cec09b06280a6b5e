"""The limit calls into TensorFlow's C++ library, and would silently do nothing if that changed."""

from concurrent.futures import ThreadPoolExecutor

from fedra.backends.tensorflow import thread_limit


def test_tensorflow_takes_the_limit_for_the_calling_thread_only():
    read_limit = thread_limit._function_named("_ZN10tensorflow26GetPerThreadMaxParallelismEv")
    before = read_limit()

    def limited(count):
        thread_limit.limit_threads(count)
        return read_limit()

    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(limited, [None, 3])) == [thread_limit._UNLIMITED, 3]
    assert read_limit() == before
