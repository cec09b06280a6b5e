"""A first import runs without collections, and leaves the collector as it was."""

import gc
import sys
import weakref

import pytest

from fedra import imports

LARGE_MODULE = """
import gc

was_collecting = gc.isenabled()
lasting = [[] for _ in range(10_000)]
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the module `trial`."""
    monkeypatch.syspath_prepend(tmp_path)
    yield (tmp_path / "trial.py").write_text
    sys.modules.pop("trial", None)
    gc.enable()


@pytest.fixture
def nothing_frozen():
    """The tests' own process keeps its libraries frozen, for speed."""
    gc.unfreeze()
    yield
    gc.collect()
    gc.freeze()


class Cycle:
    def __init__(self):
        self.itself = self


def is_in(generation, x):
    return any(each is x for each in gc.get_objects(generation))


def test_a_modules_objects_start_old_and_garbage_is_still_collected(write, nothing_frozen):
    write(LARGE_MODULE)
    garbage = weakref.ref(Cycle())
    module = imports.import_module("trial")
    assert gc.isenabled()
    assert not module.was_collecting
    assert is_in(2, module.lasting)
    gc.collect()
    assert garbage() is None


def test_a_second_import_leaves_young_objects_young(write, nothing_frozen):
    write(LARGE_MODULE)
    module = imports.import_module("trial")
    gc.collect()
    young = Cycle()
    assert imports.import_module("trial") is module
    assert is_in(0, young)


def test_what_was_frozen_on_purpose_stays_frozen(write, nothing_frozen):
    write(LARGE_MODULE)
    frozen = Cycle()
    gc.freeze()
    module = imports.import_module("trial")
    assert not is_in(None, frozen)
    assert is_in(None, module.lasting)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_as_it_was_after_an_import_that_fails(write, is_enabled):
    write("1 / 0")
    if not is_enabled:
        gc.disable()
    with pytest.raises(ZeroDivisionError):
        imports.import_module("trial")
    assert gc.isenabled() == is_enabled
