"""`tff.backends`. Fedra's local runtime serves as both the native and the test backend."""

from fedra.compat import missing_names
from fedra.compat.tff.backends import native, test

__all__ = ["native", "test"]
__getattr__ = missing_names.getattr_for(__name__)
