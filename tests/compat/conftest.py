import collections.abc

import pytest
import tensorflow as tf

from fedra.compat import type_methods


@pytest.fixture
def tffs_type_methods():
    """Gives the types the methods that a user's import of `tff` does, for one test."""
    with pytest.MonkeyPatch.context() as patch:
        for kind, name, method in type_methods.additions():
            patch.setattr(kind, name, method, raising=False)
        yield
    # Otherwise `isinstance` would remember that a struct type had `__iter__` and `__len__`.
    collections.abc.Iterable._abc_caches_clear()
    collections.abc.Sized._abc_caches_clear()


@pytest.fixture(autouse=True)
def no_global_seed():
    """TFF's results were recorded without one. An earlier test's would change a seeded shuffle."""
    tf.random.set_seed(None)
