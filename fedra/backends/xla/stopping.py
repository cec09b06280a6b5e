"""Lets another thread stop the loops of a running program, which XLA has no call for.

The program gets one more argument: flags that it reads where they are, in the caller's memory.
Each loop looks at them before each turn, and ends if they are set.
"""

from typing import Any

import numpy as np
from jax.interpreters.mlir import ir, make_ir_context

from fedra.backends import mlir
from fedra.errors import BackendError
from fedra.values import arrays

# Each turn reads the next flag. A compiler would read a single flag only once, before the loop.
_FLAGS = arrays.WORTH_ALIGNING
_LOOP = "stablehlo.while"
_SEE_OUTER_VALUES = (_LOOP, "stablehlo.case", "stablehlo.if")

_build = mlir.Builder(ir)


def has_loops(module: str) -> bool:
    return _LOOP in module


def new_flags() -> np.ndarray:
    """Flags that are not set. They are aligned, or XLA would read a copy."""
    flags = arrays.allocate((_FLAGS,), np.dtype(np.int8))
    flags.fill(0)
    return flags


def with_flags(module: str) -> str:
    """The same module, whose `main` takes the flags last."""
    with make_ir_context(), ir.Location.unknown():
        parsed = ir.Module.parse(module)
        supply = _Supply(parsed.operation)
        for loop in list(mlir.operations_named(parsed.operation, _LOOP)):
            _watch_flags(loop, supply.flags_at(loop))
        return str(parsed)


class _Supply:
    """Passes the flags from `main` to each function that needs them."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self._flags: dict[str, Any] = {}
        self._flags_in(ir.SymbolTable(module)["main"].operation)

    def flags_at(self, op: Any) -> Any:
        owner = op.parent
        while owner.name in _SEE_OUTER_VALUES:
            owner = owner.parent
        if owner.name != "func.func":
            raise BackendError(f"a loop inside {owner.name} could not be stopped")
        return self._flags_in(owner)

    def _flags_in(self, function: Any) -> Any:
        name = function.attributes["sym_name"].value
        if name not in self._flags:
            self._flags[name] = _add_parameter(function, _build.tensor([_FLAGS], "i8"))
            calls = mlir.operations_named(self._module, "func.call")
            for call in [call for call in calls if call.attributes["callee"].value == name]:
                operands = [*call.operands, self.flags_at(call)]
                types = [result.type for result in call.results]
                callee = {"callee": call.attributes["callee"]}
                _replace(call, ir.Operation.create("func.call", types, operands, callee))
        return self._flags[name]


def _replace(old: Any, new: Any) -> None:
    """The new operation may have more results than the old."""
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
    position_type = _build.tensor([], "i32")
    with ir.InsertionPoint(loop):
        state = [*loop.operands, _build.constant(position_type, 0)]
    types = [*(result.type for result in loop.results), position_type]
    watching = ir.Operation.create(_LOOP, types, state, regions=2)
    for old, new in zip(loop.regions, watching.regions, strict=True):
        old.blocks[0].append_to(new)
    _replace(loop, watching)
    condition, body = (region.blocks[0] for region in watching.regions)

    position, end = condition.add_argument(position_type, ir.Location.unknown()), [*condition][-1]
    with ir.InsertionPoint(end):
        one_flag = _build.tensor([1], "i8")
        flag = _build.op("dynamic_slice", one_flag, flags, position, slice_sizes=mlir.array([1]))
        is_clear = _build.equal(flag, _build.constant(one_flag, 0))
        (goes_on,) = end.operands
        is_clear = _build.op("reshape", goes_on.type, is_clear)
        end.operands[0] = _build.op("and", goes_on.type, goes_on, is_clear)

    position, end = body.add_argument(position_type, ir.Location.unknown()), [*body][-1]
    with ir.InsertionPoint(end):
        position = _build.op("add", position_type, position, _build.constant(position_type, 1))
        count = _build.constant(position_type, _FLAGS)
        position = _build.op("remainder", position_type, position, count)
        ir.Operation.create("stablehlo.return", [], [*end.operands, position])
    end.erase()
