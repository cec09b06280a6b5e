"""The functions by which an executor gets at what is there already: its data and clients' state."""

import abc
import enum
from typing import ClassVar

from fedra.attributes import cached_property
from fedra.types import FunctionType, TensorType
from fedra.values.digests import digest_of

# The result of a function that only has something to say, or nothing.
ANSWER = TensorType("str")


class Reach(enum.Enum):
    """What a call touches besides its argument, and so who may cache it."""

    NOTHING = enum.auto()
    READS_SITE = enum.auto()
    CHANGES_SITE = enum.auto()


class SiteFunction(abc.ABC):
    """Each kind is a frozen attrs class whose fields say all that a worker needs to know."""

    reach: ClassVar[Reach] = Reach.READS_SITE

    @property
    @abc.abstractmethod
    def type_signature(self) -> FunctionType: ...

    @cached_property
    def digest(self) -> str:
        return digest_of(repr(self))
