"""Lowers leaves to StableHLO with static shapes, which XLA and IREE both compile."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import context

from fedra.errors import BackendError
from fedra.formats.effects import STABLEHLO_FORMAT, TENSORFLOW_FORMAT
from fedra.formats.stablehlo_modules import CALLING_CONVENTION
from fedra.formats.tensorflow import graph_defs
from fedra.ir.leaf import Leaf
from fedra.types import TensorType

_ELEMENT_TYPES = {"float16": "f16", "bfloat16": "bf16"}
_PRODUCT = re.compile(
    r"(?P<result>%\w+) = (?P<op>stablehlo\.(?:dot |dot_general |convolution\())"
    r"(?P<left>%[\w#]+), (?P<right>%[\w#]+)(?P<attributes>.*) : "
    r"\(tensor<(?P<left_shape>(?:\d+x)*)f32>, tensor<(?P<right_shape>(?:\d+x)*)f32>\)"
)


def lower(
    function: Callable[..., Sequence[tf.Tensor]],
    inputs: Sequence[TensorType],
    leaves: Sequence[Leaf],
    precision: str,
) -> str:
    """The text of a module whose `main` is a function of tensors that calls these leaves."""
    compiled = tf.function(function, jit_compile=True, autograph=False)
    with _functions_registered(leaves):
        stages = compiled.experimental_get_compiler_ir(*map(graph_defs.spec_of, inputs))
        text: str = stages("stablehlo")
    # Such a result would come back padded to its largest size, with nothing to tell.
    if re.search(r"func\.func @main.*stablehlo\.bounds", text):
        raise BackendError("the shape of a result depends on the values of the arguments")
    return text if precision == "float32" else _with_narrow_products(text, precision)


def lower_leaf(leaf: Leaf, inputs: Sequence[TensorType], precision: str) -> str:
    return lower(lambda *tensors: call(leaf, tensors), inputs, [leaf], precision)


def call(leaf: Leaf, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Adds a leaf to the function being lowered."""
    if leaf.format != STABLEHLO_FORMAT:
        return graph_defs.inline(leaf, inputs)[0]
    specs = [graph_defs.spec_of(atom) for atom in leaf.type_signature.result.atoms]
    outputs = xla.call_module(
        list(inputs),
        version=CALLING_CONVENTION,
        module=leaf.payload,
        Tout=[spec.dtype for spec in specs],
        Sout=[spec.shape for spec in specs],
        platforms=["CPU"],
        disabled_checks=[xla.call_module_disable_check_platform()],
    )
    return list(outputs) if specs else []


@contextlib.contextmanager
def _functions_registered(leaves: Sequence[Leaf]) -> Iterator[None]:
    """The compiler looks for loop bodies in the eager context, but importing leaves them out."""
    graphs = (graph_defs.runnable(leaf) for leaf in leaves if leaf.format == TENSORFLOW_FORMAT)
    context.ensure_initialized()
    with contextlib.ExitStack() as stack:
        for function in (function for graph in graphs for function in graph.library.function):
            # LiteRT's converter may have left an optimized copy under this name, which will do.
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                context.context().add_function_def(function)
                stack.callback(context.remove_function, function.signature.name)
        yield


def _with_narrow_products(text: str, precision: str) -> str:
    """Rounds the operands of float32 matrix products and convolutions. Sums stay in float32."""
    narrow = _ELEMENT_TYPES[precision]

    def rewritten(product: re.Match[str]) -> str:
        lines, names, types = [], [], []
        for side in ("left", "right"):
            shape = product[f"{side}_shape"]
            names.append(f"%{side}_{product['result'][1:]}")
            types.append(f"tensor<{shape}{narrow}>")
            signature = f"(tensor<{shape}f32>) -> {types[-1]}"
            lines.append(f"{names[-1]} = stablehlo.convert {product[side]} : {signature}")
        call = f"{product['op']}{', '.join(names)}{product['attributes']} : ({', '.join(types)})"
        return "\n".join([*lines, f"{product['result']} = {call}"])

    return _PRODUCT.sub(rewritten, text)
