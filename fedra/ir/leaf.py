"""Leaves: the functions from TensorFlow, JAX or a model file that a program calls.

A leaf has no federated operator inside it. The driver makes it, and it runs on whichever machine
has the values that it is applied to.
"""

import enum

import attrs

from fedra.attributes import cached_property
from fedra.errors import TypeCheckError
from fedra.types import AbstractType, FederatedType, FunctionType, PlacementType, Type
from fedra.values.digests import digest_of


class Effect(enum.Flag):
    """A set of flags for what a leaf does besides computing its result from its argument."""

    NONE = 0
    RANDOM = enum.auto()
    LOCAL_STATE = enum.auto()
    ASSERTION = enum.auto()
    EXTERNAL = enum.auto()


@attrs.frozen(slots=False, eq=False, repr=False)
class Leaf:
    """An opaque function on tensors and sequences.

    Attributes:
        format: What the payload is, with its version, as in "tensorflow.graph/1".
        payload: A function from the atoms of the parameter to the atoms of the result.
    """

    name: str
    type_signature: FunctionType
    format: str
    payload: bytes

    def __attrs_post_init__(self) -> None:
        for part in self.type_signature.children:
            require_local_data(part, f"The leaf {self.name}")

    @cached_property
    def digest(self) -> str:
        return digest_of("leaf", self.name, str(self.type_signature), self.format, self.payload)

    def __repr__(self) -> str:
        return f"<leaf {self.name}: {self.type_signature}>"


def require_local_data(type_: Type, user: str) -> None:
    """Raises an error unless the type has only tensors, sequences and structs.

    `user` is what the error calls the thing that needs them, such as "A constant".
    """
    if type_.contains(FederatedType):
        raise TypeCheckError(
            f"{user} works on the values of one participant, so it cannot have the placed type "
            f"{type_}. Declare the member type, and apply it with federated_map."
        )
    if type_.contains(FunctionType, AbstractType, PlacementType):
        raise TypeCheckError(f"{user} works on tensors, sequences and structs, not on {type_}.")
