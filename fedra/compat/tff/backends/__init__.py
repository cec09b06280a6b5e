"""`tff.backends`. Fedra's local runtime serves as both the native and the test backend."""

from fedra.compat import uncovered
from fedra.compat.tff.backends import native, test

__all__ = ["native", "test"]
__getattr__ = uncovered.pointing_to_fedra(__name__)
