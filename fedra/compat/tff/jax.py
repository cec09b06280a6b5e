"""`tff.jax`."""

import fedra as fd
from fedra.compat import specs, uncovered

__all__ = ["computation"]
__getattr__ = uncovered.pointing_to_fedra(__name__)

computation = specs.decorator_like_tffs(fd.jax_computation)
