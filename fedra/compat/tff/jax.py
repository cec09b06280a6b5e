"""`tff.jax`: TFF's decorator for JAX code."""

import fedra as fd
from fedra.compat import missing_names, specs

__all__ = ["computation"]
__getattr__ = missing_names.getattr_for(__name__)

computation = specs.tff_style_decorator(fd.jax_computation)
