"""`tff.framework`, of which Fedra has only the reading of saved computations."""

from typing import Any

import fedra as fd
from fedra.compat import missing_names

__all__ = ["deserialize_computation"]
__getattr__ = missing_names.getattr_for(__name__)


def deserialize_computation(computation_proto: Any) -> fd.Computation:
    """Reads TFF's protocol buffer, or its bytes, since the message's class comes only with TFF."""
    if hasattr(computation_proto, "SerializeToString"):
        return fd.load_tff(computation_proto.SerializeToString())
    return fd.load_tff(computation_proto)
