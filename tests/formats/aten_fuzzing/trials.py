"""Runs one case by each path that a worker has, and looks for what a crash would not show."""

import ctypes
import functools
import itertools

import attrs
import numpy as np
import torch

from fedra.backends.eager import fusion
from fedra.backends.eager.engine import Run
from fedra.backends.protocol import Cancellation
from fedra.backends.torch import Torch, devices, leaves
from fedra.backends.torch.engine import TorchEngine
from fedra.errors import BackendError, ExecutionError, FormatError
from fedra.formats.aten import graphs
from fedra.formats.effects import effects_of
from fedra.planner.lockstep import grouping
from fedra.planner.lockstep.opened import UnsuitableError
from fedra.planner.steps import Block, Compute, Slot
from fedra.types import TensorType, torch_tensors
from tests.formats.aten_fuzzing.cases import leaf_of

REFUSALS = (FormatError, ExecutionError, BackendError, UnsuitableError)
_FILLS = (0x3D, 0xC2)
_MARGIN = 4096
_MOST_COMPARED = 2**20
_M_PERTURB = -6


@functools.cache
def _engine(puts_off_checks=False):
    return TorchEngine(devices.named("CPU:0", not puts_off_checks), puts_off_checks)


def play(graph, arrays):
    """The results of a graph as they are on the tape, whatever their types."""
    run = Run(Cancellation())
    with _engine().running(run):
        player = leaves.player_of(graph, devices.named("CPU:0", True))
        return player(run, *map(devices.from_numpy, arrays))


def run_plainly(leaf, arrays):
    effects_of(leaf)
    return Torch().compile(leaf)(arrays, Cancellation())


def run_with_checks_put_off(leaf, arrays):
    effects_of(leaf)
    return fusion.compile_block(Block.of_leaf(leaf), _engine(True))(arrays, Cancellation())


def run_in_lockstep(leaf, arrays, are_batched):
    effects_of(leaf)
    graph = grouping.batched(Torch()._open_leaf(leaf).graph, are_batched)
    slots = tuple(Slot(node.type) for node in graph.inputs)
    step = Compute.of_graph(graph, slots)
    pairs = zip(arrays, are_batched, strict=True)
    given = [np.arange(3), *(np.stack([x] * 3) if is_batched else x for x, is_batched in pairs)]
    return fusion.compile_block(Block(slots, [step], step.outputs), _engine())(
        given, Cancellation()
    )


def try_leaf(leaf, arrays, are_batched=()):
    """Whether the leaf gives results. It fails an assertion if it does anything that it may not."""
    outcomes = []
    for fill in _FILLS:
        results = _among(fill, arrays, lambda embedded: run_plainly(leaf, embedded))
        outcomes.append(_contents(results))
        for x, type_ in zip(results or (), leaf.type_signature.result.atoms, strict=False):
            assert type_.is_assignable_from(TensorType(x.dtype, x.shape)), "a wrong type"
    is_random = results is not None and "fedra.fresh_key" in graphs.runnable(leaf).ops
    assert is_random or outcomes[0] == outcomes[1], "the results depend on other memory"
    if outcomes[0] is None or None not in outcomes[0]:  # Copying a huge broadcast takes long.
        _among(0, arrays, lambda embedded: run_with_checks_put_off(leaf, embedded))
    if any(are_batched):
        found = [
            _contents(_among(fill, arrays, lambda x: run_in_lockstep(leaf, x, are_batched)))
            for fill in _FILLS
        ]
        assert found[0] == found[1], "in lockstep, the results depend on other memory"
    return results is not None


def try_call(call, random):
    """Like `try_leaf`, for the leaf of one call, which gets the type of what the call gives."""
    graph, arrays = call.as_graph()
    group, count = graphs.allowed_ops().get(call.op), len(graph.results)
    shown = attrs.evolve(graph, results=[*graph.results, *graph.nodes[-1].references])
    try:
        graphs.read(leaf_of(graph, arrays).payload)
        values = _among(0, arrays, lambda embedded: play(shown, embedded))
    except FormatError:
        values = None
    dtypes, gives_other_values = None, False
    if values is not None:
        if group != "views":
            _require_own_memory(values[:count], values[count:], call.op == "fedra.pull_back")
        gives_other_values = not all(map(torch.is_tensor, values[:count]))
        dtypes = list(map(_dtype_of, values[:count]))
    can_batch = group != "alone" and random.random() < 0.5
    are_batched = [can_batch and random.random() < 0.7 for _ in arrays]
    return try_leaf(leaf_of(graph, arrays, dtypes), arrays, are_batched) or gives_other_values


def _dtype_of(value):
    is_known = torch.is_tensor(value) and value.dtype != torch.complex32
    return torch_tensors.dtype_of(value) if is_known else "float32"


def _require_own_memory(results, operands, may_repeat):
    results, operands = ([x for x in xs if torch.is_tensor(x)] for xs in (results, operands))
    pairs = list(itertools.product(results, operands))
    for x, y in pairs if may_repeat else [*pairs, *itertools.combinations(results, 2)]:
        is_shared = x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()
        assert not (is_shared and x.numel()), "a result shares memory"
    for x in () if may_repeat else results:
        assert x.untyped_storage().nbytes() >= x.nbytes, "a result overlaps itself"


def _among(fill, arrays, function):
    """Calls a function with copies of the arrays, while this byte is around them and in new memory.

    It gives None if the function refuses them.
    """
    buffers = [np.full(x.nbytes + 2 * _MARGIN + 64, fill, np.uint8) for x in arrays]
    embedded = []
    for x, buffer in zip(arrays, buffers, strict=True):
        start = _MARGIN + -buffer.ctypes.data % 64  # Alignment may change how a sum is rounded.
        embedded.append(buffer[start : start + x.nbytes].view(x.dtype).reshape(x.shape))
        embedded[-1][...] = x
    before = [buffer.tobytes() for buffer in buffers]
    _fill_new_memory(fill)
    try:
        results = function(embedded)
    except REFUSALS:
        results = None
    finally:
        _fill_new_memory(0)
    assert before == [buffer.tobytes() for buffer in buffers], "an argument was written to"
    return results


_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)


def _fill_new_memory(fill):
    _mallopt(_M_PERTURB, fill)


def _contents(results):
    if results is None:
        return None
    contents = []
    for x in results:
        is_small = x.size <= _MOST_COMPARED
        if is_small and x.dtype == bool:
            assert x.view(np.uint8).max(initial=0) <= 1, "a boolean is neither true nor false"
        contents.append((x.shape, x.tobytes()) if is_small else None)
    return contents
