"""`tff.tensorflow`: TFF's decorator for TensorFlow code."""

import fedra as fd
from fedra.compat import missing_names, specs

__all__ = ["computation"]
__getattr__ = missing_names.getattr_for(__name__)

computation = specs.tff_style_decorator(fd.tf_computation)
