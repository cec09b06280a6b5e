"""What a worker refuses in a PyTorch graph, and the calls that ATen would get wrong unguarded."""

import json
import tracemalloc
from random import Random

import attrs
import numpy as np
import pytest
import torch

import fedra as fd
from fedra.backends.eager.engine import Run
from fedra.backends.protocol import Cancellation
from fedra.backends.torch import Torch, batching, devices, guards, leaves, signatures
from fedra.backends.torch.engine import TorchEngine
from fedra.errors import ExecutionError, FormatError
from fedra.formats.aten import graphs
from fedra.formats.aten.graphs import Graph, Node, Reference
from fedra.language.arguments import Arguments
from fedra.language.computation import TypedComputation
from tests.formats.aten_fuzzing import trials
from tests.formats.aten_fuzzing.cases import Made, call, leaf_of, made


def floats(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


def run(each, dtypes=None):
    graph, arrays = each.as_graph()
    return trials.run_plainly(leaf_of(graph, arrays, dtypes), arrays)


X, IMAGES = floats(3, 4), floats(2, 4, 6, 6)
ATEN_OPS = [op for op in graphs.allowed_ops() if not op.startswith(("fedra.", "size."))]


def test_no_allowed_op_writes_to_an_operand_or_is_random():
    for op in ATEN_OPS:
        overload = signatures.overload_of(op)
        assert not overload._schema.is_mutable, op
        assert torch.Tag.nondeterministic_seeded not in overload.tags, op
        is_view = any(result.alias_info for result in overload._schema.returns)
        assert is_view == (graphs.allowed_ops()[op] == "views"), op


def test_each_guard_is_of_an_allowed_op():
    assert guards.GUARDS.keys() <= set(ATEN_OPS)


def test_a_worker_refuses_other_ops_by_name_and_goes_on_serving(monkeypatch, tmp_path):
    def at_clients(op, *arguments):
        graph = Graph(1, [], [Node(op, arguments, {}, 1)], [Reference(1)])
        signature = fd.FunctionType("float32[2]", "float32[2]")
        leaf = attrs.evolve(leaf_of(graph, []), type_signature=signature)
        function = TypedComputation.of_definition(
            leaf, Arguments.of_fields([("x", signature.parameter)])
        )
        mapped = fd.federated_computation(
            lambda xs: fd.federated_map(function, xs), "{float32[2]}@CLIENTS"
        )
        return mapped([np.ones(2, np.float32)])

    x, path = Reference(0), tmp_path / "saved"
    refused = {
        "from_file.default": (str(path), True, 2),
        "save.default": (x, str(path)),
        "_print.default": ("text",),
        "empty.memory_format": ((2,),),
        "empty_like.default": (x,),
        "empty_strided.default": ((2,), (1,)),
        "as_strided.default": (x, (2,), (1,)),
        "as_strided_scatter.default": (x, x, (2,), (1,)),
        "native_batch_norm.default": (x, None, None, x, x, True, 0.1, 1e-5),
        "add_.Tensor": (x, x),
        "copy_.default": (x, x),
    }
    # This driver checks nothing, so each refusal is the worker's own.
    monkeypatch.setattr(graphs, "require_allowed", lambda ops: None)
    with fd.launch_workers(1) as addresses, fd.connect(addresses):
        for op, arguments in refused.items():
            with pytest.raises(FormatError, match=f"'{op}', which is not on") as caught:
                at_clients(op, *arguments)
            assert addresses[0] in str(caught.value)
        with pytest.raises(FormatError, match="does not take"):
            at_clients("reflection_pad1d_backward.default", x, x, ())
        np.testing.assert_array_equal(at_clients("neg.default", x), [[-1, -1]])
    assert not path.exists()


NOT_ASKED_FOR = call(
    "native_layer_norm_backward.default",
    *(X, X, (4,), floats(3, 1), floats(3, 1), None, None, (True, False, False)),
    outputs=3,
)
MALFORMED = {
    "no padding": call("reflection_pad1d_backward.default", floats(2, 6, 9), floats(2, 6, 6), ()),
    "a tensor for a list": call("reshape.default", X, np.array([12])),
    "a number for a dtype": call("zeros_like.default", X, dtype=300),
    "a size for a dtype": call("zeros_like.default", X, dtype=made("size.mul", 300, 1)),
    "None for a tensor": call("add.Tensor", X, None),
    "an index by keyword": call("embedding.default", X, indices=np.array([9])),
    "another overload of a quick call": call("addmm.default", 1, X, X, floats(4, 4)),
    "a keyword of another overload": call("mm.default", X, X, out_dtype=np.dtype("float32")),
    "invalid booleans": call("view.dtype", X, np.dtype(bool)),
    "a sorter": call("searchsorted.Tensor", X, X, sorter=np.full((3, 4), 99)),
    "repeated text": call("size.mul", "x", 10**12),
    "a repeated list": call("size.mul", (1,), 10**12),
    "another function": call("fedra.recurrent_layer", "load", (X,) * 4, False, (False,) * 4),
    "a tensor for a pullback": call("fedra.pull_back", X, (X,)),
    "an unknown reduction": call("mse_loss.default", X, X, 3),
    "a huge window": call("avg_pool2d.default", IMAGES, (2**31 - 1,)),
    "a huge step": call("slice.Tensor", X, 0, 0, 3, 2**63 - 1),
    "too few outputs": call("sort.default", X),
    "an absent operand": call("neg.default", Made(NOT_ASKED_FOR, 1)),
    "an absent result": NOT_ASKED_FOR,
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_call_that_does_not_fit_its_signature_is_refused_before_anything_runs(name):
    with pytest.raises(FormatError, match="damaged"):
        Torch().compile(leaf_of(*MALFORMED[name].as_graph()))


INCONSISTENT = [
    call("reflection_pad1d_backward.default", floats(2, 1, 9), floats(2, 6, 6), (2, 1)),
    call("replication_pad1d_backward.default", floats(0, 6, 9), floats(2, 6, 6), (2, 1)),
    call("reflection_pad2d_backward.default", floats(1, 4, 9, 9), IMAGES, (1, 2, 1, 2)),
    call(
        "avg_pool2d_backward.default",
        *(floats(2, 4, 3, 3), floats(1, 4, 6, 6), (2, 2), (2, 2), (0, 0), False, True, None),
    ),
    call("arange.start_step", 0, -(2**63), -1, dtype=np.dtype("int64")),
    call("replication_pad1d.default", floats(2, 6, 6), (-7, 5)),
    call("upsample_linear1d.default", floats(2, 6, 6), (9,), False, 1e-30),
    call("upsample_nearest1d_backward.default", floats(2, 6, 9), (9,), (2, 6, 6), float("nan")),
    call("zeros.default", (made("size.mul", 2**31, 2**31), 0)),
]


@pytest.mark.parametrize("each", INCONSISTENT, ids=lambda each: each.op)
def test_operands_that_do_not_agree_are_refused(each):
    with pytest.raises(ExecutionError):
        run(each)


def test_an_op_that_fails_an_assertion_in_lockstep_is_an_execution_error():
    labels, total = np.zeros((2, 3), np.int64), np.ones((), np.float32)
    operands = floats(2, 3), floats(2, 4, 3), labels, None, 0, -1, total
    graph, arrays = call("nll_loss_backward.default", *operands).as_graph()
    engine, run = TorchEngine(devices.named("CPU:0", True), False), Run(Cancellation())
    play, rule = leaves.player_of(graph, engine._device), batching.rule_for(graph.nodes[0])
    with pytest.raises(ExecutionError), engine.running(run):
        rule(play, run, [engine.place(x[None]) for x in arrays], [True] * 4)


def test_the_median_of_a_broadcast_tensor_reads_only_that_tensor():
    broadcast = made("expand.default", X[:1].copy(), (5, 4))
    values, _ = run(call("median.dim", broadcast, 0, outputs=2), ["float32", "int64"])
    np.testing.assert_array_equal(values, X[0])


def test_batch_norm_takes_statistics_that_are_broadcast():
    def gradients(vector):
        images = made("permute.default", floats(2, 6, 6, 4), (0, 3, 1, 2))
        operands = images, images, *[vector] * 5, True, 1e-5, (True,) * 3
        return run(call("native_batch_norm_backward.default", *operands, outputs=3))

    found = gradients(made("expand.default", np.ones(1, np.float32), (4,)))
    np.testing.assert_equal(found, gradients(np.ones(4, np.float32)))


def test_a_scatter_into_overlapping_windows_changes_one_entry():
    windows = made("unfold.default", np.zeros(4, np.float32), 0, 2, 1)
    (found,) = run(call("select_scatter.default", windows, np.ones(2, np.float32), 0, 1))
    np.testing.assert_array_equal(found, [[0, 0], [1, 1], [0, 0]])


BAD = torch.tensor([[0, 2**40], [-9, 1]])
TABLE, PLANE = torch.ones(2, 2), torch.ones(1, 2, 2)
INDEXING = {
    "embedding.default": (TABLE, BAD),
    "embedding_dense_backward.default": (torch.ones(2, 2, 3), BAD, 2, -1, False),
    "gather.default": (TABLE, 0, BAD),
    "index.Tensor": (TABLE, [None, BAD]),
    "index_add.default": (TABLE, 0, BAD[0], TABLE),
    "index_put.default": (TABLE, [BAD[1]], TABLE),
    "index_select.default": (TABLE, 0, BAD[1]),
    "scatter.value": (TABLE, 0, BAD, 1.0),
    "nll_loss_forward.default": (TABLE, BAD[0], None, 1, -100),
    "nll_loss_backward.default": (TABLE[0, 0], TABLE, BAD[1], None, 1, -100, TABLE[0, 0]),
    "adaptive_max_pool2d_backward.default": (PLANE, PLANE, BAD[None]),
}


@pytest.mark.parametrize("op", INDEXING)
def test_a_kernel_gets_safe_indices_when_their_check_is_put_off(op):
    seen, run = [], Run(Cancellation(), puts_off_checks=True)
    guards.GUARDS[op](lambda *operands: seen.extend(operands), run, *INDEXING[op])
    operands = [x for each in seen for x in (each if isinstance(each, list) else [each])]
    (index,) = [x for x in operands if torch.is_tensor(x) and x.dtype == torch.int64]
    assert -2 <= index.min() <= index.max() < 4
    assert not run.passed


def test_a_chain_of_views_takes_memory_in_proportion_to_its_length():
    def peak(count):
        nodes = [Node("t.default", (Reference(at),), {}, 1) for at in range(count)]
        leaf = leaf_of(Graph(1, [], nodes, [Reference(count)]), [X])
        tracemalloc.start()
        try:
            Torch().compile(leaf)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(2000) < 6 * peak(500)


def test_a_constant_with_very_many_axes_is_refused_before_they_are_multiplied():
    type_ = f"int8[{','.join([str(2**62)] * 100_000)}]"
    with pytest.raises(FormatError, match="not the type of a tensor"):
        graphs.read(json.dumps({"constants": [type_]}).encode() + b"\0")


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (lambda x: x, "shares memory"),
        (lambda x: x.neg_().clone(), "written to"),
        (lambda x: torch.empty(100_000), "other memory"),
    ],
)
def test_the_fuzzer_notices_an_op_that_misbehaves(monkeypatch, wrong, complaint):
    monkeypatch.setitem(guards.GUARDS, "neg.default", lambda op, run, x: wrong(x))
    with pytest.raises(AssertionError, match=complaint):
        trials.try_call(call("neg.default", X), Random(0))
