"""A copy of a user's module without its weights, with which the driver runs any weights."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.learning.model import Weights


class StandIn:
    """A copy of a module's structure, into which weights are put for the length of a call.

    Args:
        names: The names of the weights, in the order in which they will be given.
    """

    def __init__(self, module: torch.nn.Module, names: Sequence[str]) -> None:
        self._original, self._names = module, names
        self._module = copy_of_structure(module)
        by_name = dict(module.named_parameters()) | dict(module.named_buffers())
        self._positions = {id(by_name[name]): position for position, name in enumerate(names)}
        # Each place that holds a weight. One that is tied to another has several.
        self._places = [
            (table, key, self._positions[id(tensor)])
            for inner in self._module.modules()
            for table in (inner._parameters, inner._buffers)
            for key, tensor in table.items()
            if tensor is not None
        ]
        if not module.training:
            self._module.train()
        self._training_modes = {inner: inner.training for inner in self._module.modules()}
        for inner in self._module.modules():
            if isinstance(inner, torch.nn.Embedding | torch.nn.EmbeddingBag):
                inner.sparse = False  # Its gradient has the same values either way.

    @contextlib.contextmanager
    def with_weights(self, weights: Any, is_training: bool) -> Iterator[torch.nn.Module]:
        """Gives the module with these weights. What a call leaves in it is dropped afterwards."""
        attributes = {inner: dict(vars(inner)) for inner in self._training_modes}
        try:
            self._put(flatten(weights))
            if is_training:
                for inner, mode in self._training_modes.items():
                    inner.training = mode
            else:
                self._module.eval()
            yield self._module
        finally:
            for inner, before in attributes.items():
                vars(inner).clear()
                vars(inner).update(before)
            self._put([None] * len(self._names))

    def weights(self) -> list[torch.Tensor]:
        """The weights that the module has now. It may have assigned new tensors to its buffers."""
        found = {position: table[key] for table, key, position in self._places}
        return [found[position] for position in range(len(self._names))]

    def with_copies(self, weights: Weights, changed: Sequence[int]) -> list[torch.Tensor]:
        """The weights, with copies of the buffers and of those at the positions `changed`."""
        copied = {*changed, *(self._positions[id(buffer)] for buffer in self._original.buffers())}
        return [x.clone() if at in copied else x for at, x in enumerate(flatten(weights))]

    def changed_by(self, weights: Weights, call: Callable[[torch.nn.Module], Any]) -> list[int]:
        """The positions of the weights that a call changes in training.

        It refuses a call that uses the original module, or that keeps state in any other way.
        """
        given = [x.clone() for x in flatten(weights)]
        watcher = _Watcher(given, self._positions.keys())
        with torch.random.fork_rng(devices=[]), self.with_weights(given, True) as module, watcher:
            states = [self._plain_state()]
            for _ in range(2):
                call(module)
                if watcher.refusal is not None:
                    raise watcher.refusal
                states.append(self._plain_state())
                # A tensor that one call leaves in an attribute must not be read by the next.
                kept = (x for inner in self._training_modes for x in _tensor_attributes(inner))
                watcher.left_behind = {id(x): x for x in kept if id(x) in watcher.derived}
            assigned = [at for at, x in enumerate(self.weights()) if x is not given[at]]
            self._require_no_counter(*states)
        return sorted({*assigned, *watcher.written})

    def _plain_state(self) -> Any:
        """The numbers, and the lengths of the lists, that the modules have as attributes."""
        return {
            f"{type(inner).__name__}.{name}#{id(inner)}": len(x) if isinstance(x, list) else x
            for inner in self._training_modes
            for name, x in vars(inner).items()
            if isinstance(x, int | float | list)
        }

    def _require_no_counter(self, first: Any, second: Any, third: Any) -> None:
        for key, value in third.items():
            if first.get(key) != second.get(key) != value and value == value:
                raise TypeCheckError(
                    f"The module changes {key.partition('#')[0]} in each call, and nothing would "
                    "carry that from batch to batch. Keep it in a tensor, with register_buffer."
                )

    def _put(self, tensors: Sequence[Any]) -> None:
        for table, key, position in self._places:
            table[key] = tensors[position]


def copy_of_structure(module: torch.nn.Module) -> torch.nn.Module:
    """A deep copy that shares the module's tensors."""
    tensors = [*module.parameters(), *module.buffers()]
    tensors += [x for inner in module.modules() for x in _tensor_attributes(inner)]
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})


def _tensor_attributes(module: torch.nn.Module) -> list[torch.Tensor]:
    values = (
        x for value in vars(module).values() for x in (value if type(value) is tuple else [value])
    )
    return [x for x in values if isinstance(x, torch.Tensor)]


class _Watcher(TorchDispatchMode):
    """A dispatch mode that sees which weights a call writes to, and which tensors it reads.

    Attributes:
        derived: By their ids, the tensors that were worked out from the weights.
        left_behind: Those of them that an earlier call stored in the module.
        refusal: An error for the caller to raise. An operator such as `+` would hide it.
    """

    def __init__(self, weights: Sequence[torch.Tensor], originals: Any) -> None:
        super().__init__()
        self.written: set[int] = set()
        self.derived = weakref.WeakValueDictionary({id(x): x for x in weights})
        self.left_behind: dict[int, torch.Tensor] = {}
        self.refusal: TypeCheckError | None = None
        self._originals = originals
        self._owners = {x.untyped_storage()._cdata: at for at, x in enumerate(weights)}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = _tensors_in([args, list((kwargs or {}).values())])
        if any(id(x) in self._originals for x in operands):
            self.refusal = TypeCheckError(
                "The code uses the original module's weights, which are never trained. Use the "
                "module that your function is given, and reach its weights through its attributes."
            )
        if any(id(x) in self.left_behind for x in operands):
            self.refusal = TypeCheckError(
                "The module reads a tensor that it stored in an earlier call, and nothing would "
                "carry that from batch to batch. Start afresh in each call, or use register_buffer."
            )
        declared = op._schema.arguments
        given = dict(zip((each.name for each in declared), args, strict=False)) | (kwargs or {})
        targets: Any = [
            given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write
        ]
        if op.__name__ == "native_batch_norm.default" and args[5]:
            targets = args[3:5]  # Its schema does not say so.
        owners = (self._owners.get(x.untyped_storage()._cdata) for x in _tensors_in(targets))
        self.written.update(position for position in owners if position is not None)
        result = op(*args, **(kwargs or {}))
        if any(id(x) in self.derived for x in operands):
            self.derived.update((id(x), x) for x in _tensors_in(result))
        return result


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list):
        return [x for part in value for x in _tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []
