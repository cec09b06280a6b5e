"""Reads two facts from the printed form of StableHLO, on a driver or a worker.

All of Fedra's regular expressions over MLIR are here. They depend on how TensorFlow and IREE print
it, so pyproject.toml bounds their versions, and tests/backends/test_mlir.py checks both.
"""

import re
from typing import Any


def has_result_of_varying_size(module: str) -> bool:
    """Whether `main` returns a tensor that has only an upper bound for one of its sizes.

    The text comes from TensorFlow, which has no public bindings with which to parse it.
    """
    return re.search(r"func\.func @main.*stablehlo\.bounds", module) is not None


def dimension_numbers(attribute: Any) -> dict[str, list[int]]:
    """The fields of a gather's or a scatter's dimension numbers, except those that are empty or 0.

    IREE's bindings offer this attribute only as text.
    """
    fields = re.findall(r"(\w+) = (\[[^\]]*\]|\d+)", str(attribute))
    return {name: [int(number) for number in re.findall(r"\d+", text)] for name, text in fields}
