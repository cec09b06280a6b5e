"""Users who import `tff` get its methods on the core's types, and the core's tests do not."""

from collections.abc import Iterable, Sized

import fedra as fd
from fedra.compat import tff, type_methods
from tests.support.workers import run_python


def added_methods():
    return [name for kind, name, _ in type_methods.additions() if name in vars(kind)]


ADDED_DURING_COLLECTION = added_methods()


def test_other_tests_are_collected_and_run_without_the_methods():
    assert ADDED_DURING_COLLECTION == added_methods() == []
    struct = tff.to_type("<a=int32>")
    assert isinstance(struct, fd.StructType)
    assert not hasattr(struct, "a")
    assert not isinstance(struct, Iterable | Sized)


def test_importing_tff_adds_the_methods_to_types_that_exist_already():
    code = """
        import fedra as fd
        struct = fd.to_type("<a=int32>")
        print(hasattr(struct, "compact_representation"))
        from fedra.compat import tff
        print(struct.compact_representation(), struct.a, len(struct))
    """
    assert run_python(code, is_forked=True).splitlines() == ["False", "<a=int32> int32 1"]
