"""`tff.framework`."""

from typing import Any

import fedra as fd
from fedra.compat import uncovered

__all__ = ["deserialize_computation"]
__getattr__ = uncovered.pointing_to_fedra(__name__)


def deserialize_computation(computation_proto: Any) -> fd.Computation:
    """Takes the message or, since its class comes with TFF, its bytes."""
    serialize = getattr(computation_proto, "SerializeToString", lambda: computation_proto)
    return fd.load_tff(serialize())
