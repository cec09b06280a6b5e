import collections.abc

import pytest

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
