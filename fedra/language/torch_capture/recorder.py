"""Writes each ATen op that PyTorch code runs on fake tensors into a graph, on the driver."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fedra.errors import TypeCheckError
from fedra.formats.aten.graphs import Node, Reference, allowed_ops
from fedra.language.torch_capture import draws, equivalents
from fedra.language.torch_capture.aliases import SAME, Alias
from fedra.language.torch_capture.builder import GraphBuilder
from fedra.language.torch_capture.sizes import SYMBOLIC, Sizes, entries_per_row
from fedra.types import dtypes, torch_tensors

# A graph has no devices and no layouts, so it leaves these out.
_PLACEMENT_KEYWORDS = ("device", "layout", "memory_format", "non_blocking", "pin_memory")
_SAME_TENSOR = ("alias.default", "detach.default", "lift_fresh.default", "detach_.default")
_RENAMED_VIEWS = {"view.default": "reshape.default", "_unsafe_view.default": "reshape.default"}
# PyTorch compares sizes only to choose a kernel for these, which a graph does not record.
_CHOOSING_A_KERNEL = ("convolution.default", "convolution_backward.default")
_DEPENDS_ON_CONTENTS = (
    "The code needs the contents of a tensor in Python, as in `if`, .item() or a boolean mask, "
    "but they are not known until it runs. Keep to tensors, with torch.where in place of `if` and "
    "of masks."
)


class Recorder(TorchDispatchMode):
    """A dispatch mode that records ops. Enter it inside a `FakeTensorMode`.

    Attributes:
        bytes_per_row: The memory of all the results whose sizes are unknown, for each row.
        refusal: The last error that it raised. An operator such as `+` hides that behind its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = GraphBuilder()
        self.sizes = Sizes(self.graph)
        self.bytes_per_row = 0
        self.refusal: TypeCheckError | None = None
        # Holding each tensor keeps its id from being reused.
        self._aliases: dict[int, tuple[torch.Tensor, Alias]] = {}

    def bind(self, tensor: torch.Tensor, value: Reference) -> torch.Tensor:
        """Has a tensor stand for a value of the graph."""
        self._aliases[id(tensor)] = tensor, Alias(value, self._shape_of(tensor))
        return tensor

    def value_of(self, tensor: torch.Tensor) -> Reference:
        return self._alias_of(tensor).read(self.graph)

    def add_node(self, op: str, arguments: Any, outputs: int) -> list[Reference]:
        return self.graph.add_node(Node(op, self._argument(arguments), {}, outputs))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._dispatch(op, args, kwargs or {})
        except TypeCheckError as error:
            self.refusal = error
            raise

    def _dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = op.__name__
        if op.namespace in ("prim", "profiler") or name.startswith(
            ("sym_", "is_same_size", "is_contiguous")
        ):
            return op(*args, **kwargs)
        if name in ("size.default", "stride.default", "numel.default"):
            raise NeedsFixedSizesError(
                "This function of PyTorch needs to know the size of the batch, which differs from "
                "call to call. Write that step with other functions."
            )
        if op.namespace != "aten":
            raise _refusal(op)
        if replacement := draws.replacement_of(op, kwargs) or equivalents.of(op):
            with self:
                return replacement(*args, **kwargs)
        if name in _SPECIAL:
            return _SPECIAL[name](self, op, *args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            return self._view_in_place(op, *args, **kwargs)
        if op._schema.is_mutable:
            return self._in_place(op, args, kwargs)
        name = _RENAMED_VIEWS.get(name, name)
        if name in _SAME_TENSOR:
            return self._as_view(op(*args, **kwargs), args[0], SAME)
        if allowed_ops().get(name) == "views":
            return self._as_view(op(*args, **kwargs), args[0], name, *args[1:])
        if name in allowed_ops():
            return self._record(op, args, kwargs)
        return self._decomposed(op, args, kwargs)

    def _record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, guarding = op.__name__, contextlib.nullcontext()
        if name in _CHOOSING_A_KERNEL:
            guarding = self.sizes.environment.suppress_guards()
        # Without the Python dispatcher, some ops would fix the sizes.
        with guarding, enable_python_dispatcher():
            result = op(*args, **kwargs)
        outputs = result if isinstance(result, tuple | list) else [result]
        keywords = {key: x for key, x in kwargs.items() if key not in _PLACEMENT_KEYWORDS}
        if allowed_ops()[name] == "factories":
            keywords["dtype"] = result.dtype  # The default may differ where the graph runs.
        named = {key: self._argument(value) for key, value in keywords.items()}
        node = Node(name, self._argument(args), named, len(outputs))
        for output, value in zip(outputs, self.graph.add_node(node), strict=True):
            if output is not None:
                self._count_memory(self.bind(output, value))
        return result

    def _decomposed(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Records an op that is not allowed as the simpler ops that PyTorch defines it by."""
        if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
            raise TypeCheckError(_DEPENDS_ON_CONTENTS)
        try:
            with self:
                result = decomposition_table.get(op, op.decompose)(*args, **kwargs)
        except _UnknownOpError:
            result = NotImplemented
        if result is NotImplemented:
            raise _refusal(op)
        return result

    def _in_place(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Tensor:
        if "out" in kwargs:
            others = {key: value for key, value in kwargs.items() if key != "out"}
            with self:
                return kwargs["out"].copy_(op.overloadpacket(*args, **others))
        name, _, overload = op.__name__.partition(".")
        pure = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
        if name == "pow_":
            pure = torch.ops.aten.pow
        if pure is None or not name.endswith("_"):
            raise _refusal(op)
        with self:
            return args[0].copy_(pure(*args, **kwargs))

    def _copy_into(
        self, _: Any, target: torch.Tensor, source: Any, *rest: Any, **named: Any
    ) -> Any:
        if not isinstance(target, FakeTensor):
            raise TypeCheckError(
                "The code changes a tensor that is not one of its arguments, and nothing would "
                "keep that change. Register the tensor as a buffer of the module, or clone it."
            )
        value, alias = self.value_of(source), self._alias_of(target)
        if source.dtype != target.dtype:
            value = self.graph.add("_to_copy.default", value, dtype=self._argument(target.dtype))
        if self._argument(source.shape) != alias.shape():
            value = self.graph.add("expand.default", value, alias.shape())
        alias.write(self.graph, value)
        self._forget_constant(target)
        return target

    def _forget_constant(self, target: FakeTensor) -> None:
        """PyTorch keeps the contents of a small fake tensor, which a write makes out of date."""
        if target.constant is not None:
            with _disable_current_modes():
                target.fake_mode.fake_tensor_converter.invalidate_constant_aliases(target.constant)

    def _view_in_place(self, op: Any, x: torch.Tensor, *arguments: Any, **named: Any) -> Any:
        name = op.__name__.replace("_.", ".").replace("transpose.default", "transpose.int")
        if allowed_ops().get(name) != "views" and op.__name__ not in _SAME_TENSOR:
            raise _refusal(op)
        base, name = self._alias_of(x), name if name in allowed_ops() else SAME
        op(x, *arguments, **named)
        self._aliases[id(x)] = x, base.view(self._shape_of(x), name, *self._argument(arguments))
        return x

    def _as_view(self, view: torch.Tensor, base: torch.Tensor, op: str, *arguments: Any) -> Any:
        alias = self._alias_of(base).view(self._shape_of(view), op, *self._argument(arguments))
        self._aliases[id(view)] = view, alias
        return view

    def _clone(self, op: Any, x: torch.Tensor, **named: Any) -> torch.Tensor:
        """A graph never writes to a tensor, so a copy needs no node."""
        if named.get("dtype", x.dtype) not in (x.dtype, None):
            return self._record(op, [x], named)
        return self.bind(op(x, **named), self.value_of(x))

    def _split(self, op: Any, x: torch.Tensor, sizes: Any, axis: int = 0) -> Any:
        parts = op(x, sizes, axis)
        bounds = itertools.pairwise([0, *itertools.accumulate(part.shape[axis] for part in parts)])
        for part, (start, stop) in zip(parts, bounds, strict=True):
            self._as_view(part, x, "slice.Tensor", axis, start, stop)
        return parts

    def _unbind(self, op: Any, x: torch.Tensor, axis: int = 0) -> Any:
        return [
            self._as_view(part, x, "select.int", axis, at) for at, part in enumerate(op(x, axis))
        ]

    def _squeeze(self, op: Any, x: torch.Tensor, *axes: Any) -> torch.Tensor:
        """An axis whose size is unknown stays, even in a call where that is 1."""
        view = op(x, *axes)
        asked = range(x.ndim) if not axes else axes[0] if isinstance(axes[0], list) else axes
        ones = [axis for axis in asked if x.ndim and self._argument(x.shape[axis]) == 1]
        return self._as_view(view, x, "squeeze.dims", ones)

    def _item(self, op: Any, x: torch.Tensor) -> Any:
        if isinstance(x, FakeTensor) and x.constant is None:
            raise TypeCheckError(_DEPENDS_ON_CONTENTS)
        with _disable_current_modes():
            return op(x.constant if isinstance(x, FakeTensor) else x)

    def _index(self, op: Any, x: torch.Tensor, indices: Sequence[Any]) -> torch.Tensor:
        if any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices):
            raise TypeCheckError(_DEPENDS_ON_CONTENTS)
        return self._record(op, [x, indices], {})

    def _assert(self, _: Any, condition: torch.Tensor, message: str = "A check failed.") -> None:
        self.add_node("fedra.check", (condition, " ".join(message.split())[:200]), 1)

    def _batch_norm(self, op: Any, *args: Any) -> Any:
        results, statistics, is_training = op(*args), args[3:5], args[5]
        values = self.add_node("fedra.batch_norm", args, 5)
        for result, value in zip(results, values, strict=False):
            self._count_memory(self.bind(result, value))
        for statistic, value in zip(statistics, values[3:], strict=True):
            if statistic is not None and is_training:
                self._alias_of(statistic).write(self.graph, value)
        return results

    def _attention(self, op: Any, *args: Any, attn_mask: Any = None, scale: Any = None) -> Any:
        """The tensor that PyTorch saves for the backward pass stands for the pullback."""
        output, saved = op(*args, attn_mask=attn_mask, scale=scale)
        is_causal = len(args) > 4 and args[4]
        needed = [x.requires_grad for x in args[:3]]
        values = self.add_node(
            "fedra.attention", (args[:3], attn_mask, is_causal, scale, needed), 2
        )
        self._count_memory(output)
        return self.bind(output, values[0]), self.bind(saved, values[1])

    def _attention_backward(self, op: Any, *args: Any, **named: Any) -> Any:
        values = self.add_node("fedra.pull_back", (args[5], args[:1]), 3)
        return tuple(map(self.bind, op(*args, **named), values))

    def _alias_of(self, tensor: torch.Tensor) -> Alias:
        if id(tensor) not in self._aliases:
            if isinstance(tensor, FakeTensor):
                raise TypeCheckError(
                    "The code uses a tensor that it kept from an earlier call. Work it out each "
                    "time, or register it as a buffer of the module."
                )
            with _disable_current_modes():
                self.bind(tensor, self.graph.constant(torch_tensors.to_numpy(tensor).copy()))
        return self._aliases[id(tensor)][1]

    def _shape_of(self, tensor: torch.Tensor) -> Callable[[], tuple[Any, ...]]:
        shape = tensor.shape
        return lambda: self._argument(shape)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self.value_of(argument)
        if isinstance(argument, tuple | list):
            return tuple(map(self._argument, argument))
        if isinstance(argument, SYMBOLIC):
            return self.sizes.argument(argument)
        if isinstance(argument, torch.dtype):
            return dtypes.to_dtype(str(argument).removeprefix("torch."))
        if argument is None or isinstance(argument, int | float | str | Reference):
            return argument
        raise TypeCheckError(f"The code gives an op {argument!r:.40}, which a graph cannot hold.")

    def _count_memory(self, tensor: torch.Tensor) -> None:
        self.bytes_per_row += entries_per_row(tensor.shape) * tensor.dtype.itemsize


class NeedsFixedSizesError(TypeCheckError):
    """The error for a function whose C++ code cannot work with symbolic sizes."""


class _UnknownOpError(TypeCheckError):
    """The error for an op that is not on the allow-list, and cannot be made of ops that are."""


def _refusal(op: Any) -> _UnknownOpError:
    return _UnknownOpError(
        f"The code uses the op {op}, which is not among those that a worker runs. "
        "Write that step with other functions of PyTorch."
    )


_SPECIAL: dict[str, Callable[..., Any]] = {
    "copy_.default": Recorder._copy_into,
    **dict.fromkeys(
        ["clone.default", "_to_copy.default", "lift_fresh_copy.default"], Recorder._clone
    ),
    **dict.fromkeys(["split.Tensor", "split_with_sizes.default"], Recorder._split),
    **dict.fromkeys(["unsafe_split.Tensor", "unsafe_split_with_sizes.default"], Recorder._split),
    "unbind.int": Recorder._unbind,
    **dict.fromkeys(["squeeze.default", "squeeze.dim", "squeeze.dims"], Recorder._squeeze),
    "_local_scalar_dense.default": Recorder._item,
    "index.Tensor": Recorder._index,
    **dict.fromkeys(["_assert_async.default", "_assert_async.msg"], Recorder._assert),
    "native_batch_norm.default": Recorder._batch_norm,
    "_scaled_dot_product_flash_attention_for_cpu.default": Recorder._attention,
    "_scaled_dot_product_flash_attention_for_cpu_backward.default": Recorder._attention_backward,
}
