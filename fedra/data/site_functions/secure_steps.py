"""The four steps that a driver asks of each worker in a secure sum (Bonawitz et al., 2017)."""

import abc
from typing import ClassVar

import attrs

from fedra.data.site_functions.base import Reach, Reveals, SiteFunction
from fedra.types import FunctionType, StructType, TensorType, Type

# Fewer would hide nothing. With more, the sharing of secrets would take minutes.
FEWEST_WORKERS, MOST_WORKERS = 2, 128

SECRET_BYTES, KEY_BYTES = 16, 32
# Shares of two secrets, and the tag of their encryption.
ENVELOPE_BYTES = 2 * SECRET_BYTES + 16

# A worker's secrets for one sum. They never leave it, and go when the handle does.
SECRETS = TensorType("str")
COUNT = TensorType("int32")
ROSTER = TensorType("uint8", [None, 2, KEY_BYTES])
ENVELOPES = TensorType("uint8", [None, ENVELOPE_BYTES])
SURVIVORS = TensorType("bool", [None])
SIGNATURE, SIGNATURES = TensorType("str"), TensorType("str", [None])


class Notary(abc.ABC):
    """What a worker signs with, and checks other workers' signatures against.

    Attributes:
        is_required: Whether the worker takes part only in sums whose keys are all signed.
    """

    is_required: bool

    @abc.abstractmethod
    def sign(self, statement: bytes) -> bytes: ...

    @abc.abstractmethod
    def signer_of(self, statement: bytes, signature: bytes) -> str:
        """The name of the worker that signed. It raises `RefusedError` if no trusted worker did."""


class SecureStep(SiteFunction):
    reach: ClassVar[Reach] = Reach.CHANGES_SITE


@attrs.frozen(slots=False)
class Advertise(SecureStep):
    """Gives fresh secrets, then their two public keys and the fewest workers to hide among.

    The site fills in both fields. The notary never travels.
    """

    reveals = Reveals.MASKED_VALUES

    fewest: int = FEWEST_WORKERS
    notary: Notary | None = attrs.field(default=None, repr=False)

    @property
    def type_signature(self) -> FunctionType:
        public = StructType([TensorType("uint8", [2, KEY_BYTES]), COUNT])
        return FunctionType(None, StructType([SECRETS, public]))


@attrs.frozen(slots=False)
class Share(SecureStep):
    """Takes all workers' keys and a threshold. Gives shares of the secrets, sealed for each.

    If it `is_signed`, it also gives the worker's signature of those keys and that threshold.
    """

    reveals = Reveals.MASKED_VALUES

    is_signed: bool = False

    @property
    def type_signature(self) -> FunctionType:
        result = StructType([ENVELOPES, SIGNATURE]) if self.is_signed else ENVELOPES
        return FunctionType(StructType([SECRETS, ROSTER, COUNT]), result)


@attrs.frozen(slots=False)
class Mask(SecureStep):
    """Takes an envelope from each worker, and a stage's partial aggregates. Masks their `lanes`.

    If it `is_signed`, each worker's signature comes with the envelopes.
    """

    reveals = Reveals.MASKED_VALUES

    partial: Type
    lanes: tuple[int, ...]
    is_signed: bool = False

    @property
    def from_peers(self) -> Type:
        return StructType([ENVELOPES, SIGNATURES]) if self.is_signed else ENVELOPES

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(StructType([SECRETS, self.from_peers, self.partial]), self.partial)


@attrs.frozen(slots=False)
class Unmask(SecureStep):
    """Gives one share for each worker: of its own mask if it survived, else of its pairwise key."""

    reveals = Reveals.MASKED_VALUES

    @property
    def type_signature(self) -> FunctionType:
        shares = TensorType("uint8", [None, SECRET_BYTES])
        return FunctionType(StructType([SECRETS, SURVIVORS]), shares)
