"""`tff.backends.test`."""

from fedra.compat import uncovered
from fedra.compat.tff.backends.native import (
    set_sync_local_cpp_execution_context as set_sync_test_cpp_execution_context,
)

__all__ = ["set_sync_test_cpp_execution_context"]
__getattr__ = uncovered.pointing_to_fedra(__name__)
