"""Walks and builds StableHLO through the Python bindings of MLIR that JAX or IREE ships."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs


def operations_named(root: Any, name: str) -> Iterator[Any]:
    """All such operations within another, however deeply nested."""
    for region in root.regions:
        for block in region:
            for inner in block:
                yield from operations_named(inner.operation, name)
                if inner.operation.name == name:
                    yield inner.operation


@attrs.frozen
class Builder:
    """Adds operations at the current insertion point. `ir` is the module of the bindings."""

    ir: Any

    def tensor(self, shape: Sequence[int], element: Any) -> Any:
        return self.ir.Type.parse(f"tensor<{''.join(f'{size}x' for size in shape)}{element}>")

    def op(self, name: str, result: Any, *operands: Any, **attributes: str) -> Any:
        """An operation with one result. Its attributes are given as text."""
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


def array(numbers: Sequence[int]) -> str:
    """The text of an attribute that lists sizes or axes."""
    return f"array<i64: {', '.join(map(str, numbers))}>" if numbers else "array<i64>"
