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


class Reveals(enum.Enum):
    """What the result of a site function can tell about the site's data.

    A worker's guard has a rule for each of these, and refuses a function that declares none.

    Attributes:
        NOTHING: It follows from the argument, which must not come from held data.
        ROWS: It is held rows, which can go only into a client stage.
        VALUES_OF_COHORT: It has a value for each held client, and is guarded as their rows are.
        RECEIPT: It only confirms that a stage's results were stored.
        MASKED_VALUES: It is part of a secure sum, and can go only where that protocol says.
        COUNTS: It counts clients or rows. It may leave, and the audit log records that.
        COLUMN_TYPES: It describes the columns. It may leave, and the audit log records that.
    """

    NOTHING = enum.auto()
    ROWS = enum.auto()
    VALUES_OF_COHORT = enum.auto()
    RECEIPT = enum.auto()
    MASKED_VALUES = enum.auto()
    COUNTS = enum.auto()
    COLUMN_TYPES = enum.auto()


class SiteFunction(abc.ABC):
    """Each kind is a frozen attrs class whose fields say all that a worker needs to know."""

    reach: ClassVar[Reach] = Reach.READS_SITE
    reveals: ClassVar[Reveals]

    @property
    @abc.abstractmethod
    def type_signature(self) -> FunctionType: ...

    @cached_property
    def digest(self) -> str:
        return digest_of(repr(self))
