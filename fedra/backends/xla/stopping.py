"""Lets another thread stop the loops of a running XLA program, on a driver or a worker.

XLA has no call for that. So the program gets one more argument: flags, which it reads directly from
the caller's memory. Each loop checks them before each iteration, and ends if they are set.
"""

from typing import Any

import numpy as np
from jax.interpreters.mlir import ir

from fedra.backends import mlir
from fedra.backends.xla.engine import BUILDER
from fedra.errors import BackendError
from fedra.values import arrays

# Each iteration reads the next flag. The compiler would move the read of one flag out of the loop.
_FLAG_COUNT = arrays.WORTH_ALIGNING
_LOOP = "stablehlo.while"
# The code inside these operations can use values from the function around them.
_SEE_OUTER_VALUES = (_LOOP, "stablehlo.case", "stablehlo.if")


def has_loops(module: str) -> bool:
    return _LOOP in module


def new_flags() -> np.ndarray:
    """Flags that are not set. They are aligned, or XLA would read a copy."""
    flags = arrays.allocate((_FLAG_COUNT,), np.dtype(np.int8))
    flags.fill(0)
    return flags


def with_flags(module: str) -> str:
    """The module with loops that check the flags, which `main` takes as its last argument."""

    def watch_in_every_loop(root: Any) -> None:
        flags = _FlagParameters(root)
        for loop in list(mlir.operations_named(root, _LOOP)):
            _watch_flags(loop, flags.flags_at(loop))

    return BUILDER.edited(module, watch_in_every_loop)


class _FlagParameters:
    """The parameters by which the flags pass from `main` to each function that needs them."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._flags: dict[str, Any] = {}
        self._flags_in(ir.SymbolTable(module)["main"].operation)

    def flags_at(self, op: Any) -> Any:
        """The value that holds the flags in the function around `op`."""
        owner = op.parent
        while owner.name in _SEE_OUTER_VALUES:
            owner = owner.parent
        if owner.name != "func.func":
            raise BackendError(f"a loop inside {owner.name} could not be stopped")
        return self._flags_in(owner)

    def _flags_in(self, function: Any) -> Any:
        name = function.attributes["sym_name"].value
        if name not in self._flags:
            self._flags[name] = _add_parameter(function, BUILDER.tensor([_FLAG_COUNT], "i8"))
            calls = mlir.operations_named(self._module, "func.call")
            for call in [call for call in calls if call.attributes["callee"].value == name]:
                operands = [*call.operands, self.flags_at(call)]
                types = [result.type for result in call.results]
                callee = {"callee": call.attributes["callee"]}
                _replace(call, ir.Operation.create("func.call", types, operands, callee))
        return self._flags[name]


def _replace(old: Any, new: Any) -> None:
    """Puts one operation in the place of another. The new one may have more results."""
    ir.InsertionPoint(old).insert(new)
    for before, after in zip(old.results, new.results, strict=False):
        before.replace_all_uses_with(after)
    old.erase()


def _add_parameter(function: Any, type_: Any) -> Any:
    attributes = function.attributes
    signature = attributes["function_type"].value
    wider = ir.FunctionType.get([*signature.inputs, type_], signature.results)
    attributes["function_type"] = ir.TypeAttr.get(wider)
    if "arg_attrs" in attributes:
        attributes["arg_attrs"] = ir.ArrayAttr.get([*attributes["arg_attrs"], ir.DictAttr.get({})])
    return function.regions[0].blocks[0].add_argument(type_, ir.Location.unknown())


def _watch_flags(loop: Any, flags: Any) -> None:
    """Replaces a loop by one that also carries the position of the flag to read next."""
    position_type = BUILDER.tensor([], "i32")
    with ir.InsertionPoint(loop):
        state = [*loop.operands, BUILDER.constant(position_type, 0)]
    types = [*(result.type for result in loop.results), position_type]
    watching = ir.Operation.create(_LOOP, types, state, regions=2)
    for old, new in zip(loop.regions, watching.regions, strict=True):
        old.blocks[0].append_to(new)
    _replace(loop, watching)
    condition, body = (region.blocks[0] for region in watching.regions)

    position = condition.add_argument(position_type, ir.Location.unknown())
    end = list(condition)[-1]
    with ir.InsertionPoint(end):
        one_flag = BUILDER.tensor([1], "i8")
        flag = BUILDER.op("dynamic_slice", one_flag, flags, position, slice_sizes=mlir.array([1]))
        is_clear = BUILDER.equal(flag, BUILDER.constant(one_flag, 0))
        (should_continue,) = end.operands
        is_clear = BUILDER.op("reshape", should_continue.type, is_clear)
        end.operands[0] = BUILDER.op("and", should_continue.type, should_continue, is_clear)

    position = body.add_argument(position_type, ir.Location.unknown())
    end = list(body)[-1]
    with ir.InsertionPoint(end):
        position = BUILDER.op("add", position_type, position, BUILDER.constant(position_type, 1))
        count = BUILDER.constant(position_type, _FLAG_COUNT)
        position = BUILDER.op("remainder", position_type, position, count)
        ir.Operation.create("stablehlo.return", [], [*end.operands, position])
    end.erase()
