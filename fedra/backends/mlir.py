"""Edits StableHLO through the MLIR bindings that JAX or IREE ships, on a driver or a worker."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

_PRODUCTS = ("stablehlo.convolution", "stablehlo.dot", "stablehlo.dot_general")
_ELEMENT_TYPES = {"float16": "f16", "bfloat16": "bf16"}


def operations_named(root: Any, name: str) -> Iterator[Any]:
    """The operations inside `root` that have this name, however deeply they are nested."""
    for region in root.regions:
        for block in region:
            for inner in block:
                yield from operations_named(inner.operation, name)
                if inner.operation.name == name:
                    yield inner.operation


@attrs.frozen
class Builder:
    """A builder of StableHLO operations, which it adds at MLIR's current insertion point.

    Attributes:
        ir: The `ir` module of one library's bindings.
        new_context: Makes a context in which those bindings can parse StableHLO.
    """

    ir: Any
    new_context: Callable[[], Any]

    def edited(self, module: str, edit: Callable[[Any], None]) -> str:
        """Parses a module, lets `edit` change its root operation, and prints it again."""
        with self.new_context(), self.ir.Location.unknown():
            parsed = self.ir.Module.parse(module)
            edit(parsed.operation)
            return str(parsed)

    def tensor(self, shape: Sequence[int], element: Any) -> Any:
        return self.ir.Type.parse(f"tensor<{''.join(f'{size}x' for size in shape)}{element}>")

    def op(self, name: str, result: Any, *operands: Any, **attributes: str) -> Any:
        """Adds an operation with one result, of the type `result`. Attributes are text."""
        parsed = {key: self.ir.Attribute.parse(text) for key, text in attributes.items()}
        return self.ir.Operation.create(
            f"stablehlo.{name}", [result], list(operands), parsed
        ).result

    def constant(self, type_: Any, value: Any) -> Any:
        return self.op("constant", type_, value=f"dense<{value}> : {type_}")

    def equal(self, left: Any, right: Any) -> Any:
        result = self.tensor(left.type.shape, "i1")
        direction = "#stablehlo<comparison_direction EQ>"
        return self.op("compare", result, left, right, comparison_direction=direction)


def with_precision(module: str, precision: str, build: Builder) -> str:
    """Rounds the operands of float32 matrix products and convolutions. Sums stay in float32."""
    if precision == "float32":
        return module

    def round_operands(root: Any) -> None:
        for product in [op for name in _PRODUCTS for op in operations_named(root, name)]:
            operands = list(product.operands)
            if not all(_is_static_float32(operand.type) for operand in operands):
                continue
            with build.ir.InsertionPoint(product):
                for position, operand in enumerate(operands):
                    rounded = build.tensor(operand.type.shape, _ELEMENT_TYPES[precision])
                    product.operands[position] = build.op("convert", rounded, operand)

    return build.edited(module, round_operands)


def without_hidden_rounding(module: str, build: Builder) -> str:
    """Asks for full precision in float32 products, whose operands an accelerator may round."""

    def ask_for_highest(root: Any) -> None:
        highest = build.ir.Attribute.parse("#stablehlo<precision HIGHEST>")
        for product in [op for name in _PRODUCTS for op in operations_named(root, name)]:
            is_float32 = all(_is_static_float32(operand.type) for operand in product.operands)
            if is_float32 and "algorithm" not in product.attributes:
                product.attributes["precision_config"] = build.ir.ArrayAttr.get([highest] * 2)

    return build.edited(module, ask_for_highest)


def _is_static_float32(tensor_type: Any) -> bool:
    return tensor_type.has_static_shape and str(tensor_type.element_type) == "f32"


def array(numbers: Sequence[int]) -> str:
    """The text of an attribute that lists sizes or axes."""
    return f"array<i64: {', '.join(map(str, numbers))}>" if numbers else "array<i64>"
