"""The site function by which a driver learns whether a site releases only secure sums."""

import attrs
import numpy as np

from fedra.data.site_functions.base import Reveals, SiteFunction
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
