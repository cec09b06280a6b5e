"""Hypothesis strategies for types, and for values of a type."""

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import fedra as fd
from fedra.types import dtypes

_NAMES = st.sampled_from([None, "a", "b", "y", "x", "two words", "größe"])
_SHAPES = st.none() | st.lists(st.none() | st.integers(0, 3), max_size=2)


def tensor_types(names=dtypes.NAMES):
    return st.builds(fd.TensorType, st.sampled_from(names), _SHAPES)


def _structs(children, min_size=0):
    elements = st.lists(
        st.tuples(_NAMES, children),
        min_size=min_size,
        max_size=3,
        unique_by=lambda e: e[0] or object(),
    )
    return elements.map(fd.StructType)


def local_types(tensors=None):
    tensors = tensor_types() if tensors is None else tensors
    element = st.recursive(tensors, lambda inner: _structs(inner, min_size=1), max_leaves=3)
    return st.recursive(tensors | element.map(fd.SequenceType), _structs, max_leaves=4)


def value_types(tensors=None):
    local = local_types(tensors)
    placed = st.builds(fd.FederatedType, local, st.just(fd.CLIENTS), st.booleans()) | st.builds(
        fd.FederatedType, local, st.just(fd.SERVER)
    )
    return st.recursive(local | placed, _structs, max_leaves=3)


def all_types(tensors=None):
    simple = value_types(tensors) | st.just(fd.PlacementType()) | st.just(fd.AbstractType("T"))
    return st.recursive(
        simple,
        lambda inner: _structs(inner) | st.builds(fd.FunctionType, st.none() | inner, inner),
        max_leaves=3,
    )


@st.composite
def values(draw, type_):
    """A value as a computation would return it."""
    match type_:
        case fd.TensorType():
            shape = draw(st.lists(st.none(), max_size=2)) if type_.shape is None else type_.shape
            return draw(
                _arrays(type_.dtype, [draw(st.integers(0, 3)) if d is None else d for d in shape])
            )[()]
        case fd.StructType():
            elements = [draw(values(child)) for child in type_.children]
            return (
                dict(zip(type_.names, elements, strict=True)) if type_.is_named else tuple(elements)
            )
        case fd.FederatedType(all_equal=True):
            return draw(values(type_.member))
    return draw(st.lists(values(type_.children[0]), max_size=3))


def _arrays(dtype, shape):
    if dtype == dtypes.STRING:
        return hnp.arrays(object, shape, elements=st.binary(max_size=3))
    if dtype.name == "bfloat16":
        return hnp.arrays(np.int8, shape).map(lambda array: array.astype(dtype))
    return hnp.arrays(dtype, shape)
