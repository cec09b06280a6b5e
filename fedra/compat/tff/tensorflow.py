"""`tff.tensorflow`: TFF's decorator for TensorFlow code."""

from fedra.compat import missing_names, specs
from fedra.compat.structs import TracerWithStructs
from fedra.language.front_ends import TENSORFLOW

__all__ = ["computation"]
__getattr__ = missing_names.getattr_for(__name__)

computation = specs.tff_style_decorator(TracerWithStructs(TENSORFLOW))
