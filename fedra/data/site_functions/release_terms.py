"""The site functions by which a driver learns on what terms a site will run its program."""

import attrs
import numpy as np

from fedra.data.site_functions.base import Reach, Reveals, SiteFunction
from fedra.types import FunctionType, TensorType
from fedra.values.value import Value

_ANSWER = TensorType("bool")


@attrs.frozen(slots=False)
class NeedsSecureSums(SiteFunction):
    """Gives `is_needed`, which the site fills in from its policy."""

    reveals = Reveals.NOTHING

    is_needed: bool = False

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(None, _ANSWER)

    def answer(self) -> Value:
        return Value(_ANSWER, [np.array(self.is_needed)])


@attrs.frozen(slots=False)
class IsPending(SiteFunction):
    """Asks whether the driver's request for any of some programs still awaits approval."""

    reach = Reach.CHANGES_SITE  # The answer changes, so nothing may cache it.
    reveals = Reveals.NOTHING

    digests: tuple[str, ...]

    @property
    def type_signature(self) -> FunctionType:
        return FunctionType(None, _ANSWER)

    def answer(self, is_pending: bool) -> Value:
        return Value(_ANSWER, [np.array(is_pending)])
