"""`tff.backends.test`, which is the same as the native backend here."""

from fedra.compat import missing_names
from fedra.compat.tff.backends.native import (
    set_sync_local_cpp_execution_context as set_sync_test_cpp_execution_context,
)

__all__ = ["set_sync_test_cpp_execution_context"]
__getattr__ = missing_names.getattr_for(__name__)
