from hypothesis import given
from hypothesis import strategies as st

import fedra as fd
from fedra.types.relations import common_supertype
from tests.support.strategies import all_types, local_types

# Few enough that two draws are often related.
NARROW = st.sampled_from(["int32[2]", "int32[?]", "int32[...]"]).map(fd.to_type)


@st.composite
def loosened(draw, type_):
    """A type that should be assignable from `type_`."""
    match type_:
        case fd.TensorType(shape=tuple() as shape):
            dims = [draw(st.sampled_from([dim, None])) for dim in shape]
            return fd.TensorType(type_.dtype, draw(st.sampled_from([dims, None])))
        case fd.StructType():
            return type_.with_children([draw(loosened(child)) for child in type_.children])
        case fd.SequenceType():
            return fd.SequenceType(draw(loosened(type_.element)))
        case fd.FederatedType():
            all_equal = type_.all_equal and draw(st.booleans())
            return fd.FederatedType(draw(loosened(type_.member)), type_.placement, all_equal)
        case fd.FunctionType():
            return fd.FunctionType(type_.parameter, draw(loosened(type_.result)))
    return type_


@given(all_types())
def test_notation_and_bytes_give_the_type_back(type_):
    for copy in (fd.to_type(str(type_)), fd.loads(fd.dumps(type_))):
        assert copy == type_
        assert hash(copy) == hash(type_)
        assert repr(copy) == repr(type_)
        assert copy.is_equivalent_to(type_)
        assert fd.dumps(copy) == fd.dumps(type_)


@given(all_types(), st.data())
def test_assignability_is_a_partial_order(low, data):
    middle = data.draw(loosened(low))
    high = data.draw(loosened(middle))
    assert middle.is_assignable_from(low)
    assert high.is_assignable_from(middle)
    assert high.is_assignable_from(low)
    assert low.is_assignable_from(high) == low.is_equivalent_to(high) == (low == high)


@given(all_types(), st.data())
def test_parameters_vary_the_other_way(narrow, data):
    wide = data.draw(loosened(narrow))
    assert fd.FunctionType(narrow, wide).is_assignable_from(fd.FunctionType(wide, narrow))
    assert fd.FunctionType(wide, "bool").is_assignable_from(fd.FunctionType(narrow, "bool")) == (
        wide == narrow
    )


@given(local_types(NARROW), local_types(NARROW))
def test_a_common_supertype_covers_both(left, right):
    joined = common_supertype(left, right)
    if joined is None:
        assert not left.is_assignable_from(right)
        assert not right.is_assignable_from(left)
    else:
        assert joined.is_assignable_from(left)
        assert joined.is_assignable_from(right)
