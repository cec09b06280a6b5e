"""Writes calls of kernels into a graph for PyTorch's interpreter, on a driver or a worker."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary, WeakIdRef

# What these give may differ between calls whose operands have the same layout, by more than the
# values in a tensor: they give Python a value, choose a shape, draw numbers, or take data from it.
_UNSTEADY_TAGS = frozenset(
    [
        torch.Tag.data_dependent_output,
        torch.Tag.dynamic_output_shape,
        torch.Tag.nondeterministic_seeded,
    ]
)
_UNSTEADY_OPS = ("aten::lift_fresh", "aten::as_strided")
# The interpreter knows these by their positions.
_MEMORY_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)


class Recorder(TorchDispatchMode):
    """Records the kernels that are called within it, as a function of some tensors."""

    def __init__(self, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._graph: Any = torch._C.Graph()
        self._values = WeakIdKeyDictionary()
        self._constants: dict[Hashable, Any] = {}
        self._is_faithful = True
        for tensor in inputs:
            self._values[tensor] = self._graph.addInput()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise PyTorch would import its compiler here, which takes a worker a second."""
        return False

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        try:
            self._is_faithful = self._is_faithful and self._add(op, args, kwargs or {}, result)
        except TypeError:  # A graph cannot hold every constant, such as an integer of 2**63.
            self._is_faithful = False
        return result

    def function_giving(self, results: Sequence[Any]) -> Callable[..., Any] | None:
        """A function that gives some results and then its own inputs, or None.

        It is None if the function might not do what the tape does.
        """
        if not self._is_faithful:
            return None
        # The interpreter would wait for the global lock to drop an input, which Python has too.
        kept = [*map(self._value_of, results), *self._graph.inputs()]
        packed = self._append("prim::TupleConstruct", kept).output()
        packed.setType(torch._C.TupleType([torch._C.TensorType.get()] * len(kept)))
        self._graph.registerOutput(packed)
        # Both know which ops write to their operands, and neither changes a kernel.
        torch._C._jit_pass_cse(self._graph)
        torch._C._jit_pass_dce(self._graph)
        return torch._C._create_function_from_graph("replay", self._graph)

    def _add(self, op: Any, args: Sequence[Any], kwargs: Any, result: Any) -> bool:
        """Adds a call to the graph, and says whether that could be done."""
        if torch.is_grad_enabled() or (kernel := _kernel_of(op)) is None:
            return False
        rest = [kwargs.get(name, default) for name, default in kernel.defaults[len(args) :]]
        operands = list(map(self._value_of, [*args, *rest], kernel.types))
        node = self._append(kernel.name, operands, kernel.outputs)
        outputs = result if isinstance(result, tuple) else (result,)
        for tensor, value in zip(outputs, node.outputs(), strict=False):
            if tensor is not None:
                self._values[tensor] = value
        # The interpreter chooses among overloads by the operands' types. For a plain number in the
        # place of a tensor, it rightly chooses the one that takes a scalar.
        chosen = node.schema()
        return chosen == kernel.schema or (chosen != "(no schema)" and _has_number(args, kernel))

    def _value_of(self, x: Any, declared: Any = None) -> Any:
        if isinstance(x, torch.Tensor):
            return self._values.get(x) or self._constant(x)
        if isinstance(x, torch.memory_format):
            return self._constant(_MEMORY_FORMATS.index(x))
        if not isinstance(x, list | tuple):
            return self._constant(x)
        if x and all(type(each) is int for each in x):  # It need not be built anew in each call.
            return self._constant(list(x))
        is_optional = isinstance(declared, torch._C.OptionalType)
        packed = self._append("prim::ListConstruct", list(map(self._value_of, x))).output()
        return packed.setType(declared.getElementType() if is_optional else declared)

    def _constant(self, x: Any) -> Any:
        if (key := _key_of(x)) not in self._constants:
            self._constants[key] = self._graph.insertConstant(x)
            # Without a mark, PyTorch would merge constants that compare equal, such as 0 and -0.
            self._constants[key].node().i_("mark", len(self._constants))
        return self._constants[key]

    def _append(self, name: str, operands: Sequence[Any], outputs: int = 1) -> Any:
        return self._graph.insertNode(self._graph.create(name, operands, outputs))


class _Kernel(NamedTuple):
    """What an op's schema says. Reading that takes longer than the rest of recording a call."""

    name: str
    schema: str
    defaults: Sequence[tuple[str, Any]]
    types: Sequence[Any]
    outputs: int


@functools.cache
def _kernel_of(op: Any) -> _Kernel | None:
    """None for an op that cannot be recorded."""
    if op is torch.ops.aten._unsafe_view.default:  # Its schema hides that it shares memory.
        op = torch.ops.aten.view.default
    schema = op._schema
    gives_tensors = all(str(each.type) == "Tensor" for each in schema.returns)
    if schema.name in _UNSTEADY_OPS or not _UNSTEADY_TAGS.isdisjoint(op.tags) or not gives_tensors:
        return None
    defaults = [(each.name, each.default_value) for each in schema.arguments]
    types = [each.type for each in schema.arguments]
    return _Kernel(schema.name, str(schema), defaults, types, len(schema.returns))


def _key_of(constant: Any) -> Hashable:
    """It is equal only for constants that no kernel can tell apart."""
    if not isinstance(constant, torch.Tensor):
        return repr(constant)
    return WeakIdRef(constant) if constant.ndim else (constant.dtype, repr(constant.item()))


def _has_number(args: Sequence[Any], kernel: _Kernel) -> bool:
    pairs = zip(args, kernel.types, strict=False)
    return any(isinstance(x, int | float) and str(type_) == "Tensor" for x, type_ in pairs)
