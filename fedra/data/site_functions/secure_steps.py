"""The four steps that a driver asks of each worker in a secure sum (Bonawitz et al., 2017)."""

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


class SecureStep(SiteFunction):
    reach: ClassVar[Reach] = Reach.CHANGES_SITE


@attrs.frozen(slots=False)
class Advertise(SecureStep):
    """Gives fresh secrets, then their two public keys and the fewest workers to hide among."""

    reveals = Reveals.MASKED_VALUES

    fewest: int = FEWEST_WORKERS

    @property
    def type_signature(self) -> FunctionType:
        public = StructType([TensorType("uint8", [2, KEY_BYTES]), COUNT])
        return FunctionType(None, StructType([SECRETS, public]))


@attrs.frozen(slots=False)
class Share(SecureStep):
    """Takes all workers' keys and a threshold. Gives shares of the secrets, sealed for each."""

    reveals = Reveals.MASKED_VALUES

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(StructType([SECRETS, ROSTER, COUNT]), ENVELOPES)


@attrs.frozen(slots=False)
class Mask(SecureStep):
    """Takes an envelope from each worker, and a stage's partial aggregates. Masks their `lanes`."""

    reveals = Reveals.MASKED_VALUES

    partial: Type
    lanes: tuple[int, ...]

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(StructType([SECRETS, ENVELOPES, self.partial]), self.partial)


@attrs.frozen(slots=False)
class Unmask(SecureStep):
    """Gives one share for each worker: of its own mask if it survived, else of its pairwise key."""

    reveals = Reveals.MASKED_VALUES

    @property
    def type_signature(self) -> FunctionType:
        shares = TensorType("uint8", [None, SECRET_BYTES])
        return FunctionType(StructType([SECRETS, SURVIVORS]), shares)
