"""A report says what leaves and from which inputs, summarizes models, and believes no name."""

from pathlib import Path

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from torch import nn

import fedra as fd
from fedra.arrays import namespace as xp
from fedra.formats.aten import graphs
from fedra.ir.leaf import Leaf
from fedra.language.arguments import Arguments
from fedra.language.computation import TypedComputation
from tests.review.reading import ROWS, report, section, summed, warnings
from tests.support.workers import run_command, run_python

SAMPLES = Path(__file__).parents[1] / "backends" / "samples"


def _computation_of(leaf):
    parameter = leaf.type_signature.parameter
    return TypedComputation.of_definition(leaf, Arguments.of_parameter(parameter))


@pytest.mark.parametrize(
    ("front_end", "total", "count"),
    [
        (fd.array_computation, xp.sum, lambda x: xp.sum(xp.ones_like(x))),
        (fd.tf_computation, tf.reduce_sum, tf.size),
        (fd.torch_computation, torch.sum, lambda x: torch.ones_like(x).sum()),
    ],
)
def test_each_result_is_traced_to_its_own_inputs(front_end, total, count):
    @front_end
    def leaf(rows, scale):
        ages, incomes = rows["age"], rows["income"]
        return {"a": total(ages) * scale, "innocent": total(incomes), "n": count(ages)}

    program = summed(leaf, f"<age={ROWS},income={ROWS},note={ROWS}>", "float32[2,3]")
    assert section(program, "Summary")[0].startswith(
        "At each call, the site sends the driver 8 numbers, in 1 message"
    )
    assert section(program, "What leaves the site")[:6] == [
        'Computed from "ages.age"; the driver\'s "choice":',
        '1. 6 numbers (2 x 3), added up over the site\'s clients, called "a"',
        'Computed from "ages.income":',
        '2. 1 number, added up over the site\'s clients, called "innocent"',
        'Computed from the number of rows in "ages.age":',
        '3. 1 number, added up over the site\'s clients, called "n"',
    ]
    assert '"ages.note": the site\'s data, 1 number in each row; in no result' in section(
        program, "Inputs"
    )


def test_data_is_followed_through_a_variable_and_a_loop():
    def leaf(rows):
        box = tf.Variable(0.0)
        box.assign(tf.reduce_sum(rows["age"]))
        shift = lambda at, a, b: (at + 1, b, tf.reduce_sum(rows["income"]))  # noqa: E731
        return box.read_value(), tf.while_loop(lambda at, *_: at < 5, shift, (0, 0.0, 0.0))[1]

    program = summed(fd.tf_computation(leaf), f"<age={ROWS},income={ROWS}>")
    stored, _, looped, *_ = section(program, "What leaves the site")
    assert '"age"' in stored
    assert looped == 'Computed from "income":'


def test_data_is_followed_from_one_stage_to_the_next():
    @fd.federated_computation(f"{{{ROWS}}}@CLIENTS")
    def variance(ages):
        mean = fd.federated_mean(fd.federated_map(fd.array_computation(xp.mean), ages))
        squares = fd.array_computation(lambda x, mean: xp.sum((x - mean) ** 2))
        return fd.federated_sum(fd.federated_map(squares, (ages, fd.federated_broadcast(mean))))

    assert "in 2 messages" in report(variance)
    assert "Computed from the data; values that the driver chooses:" in report(variance)


def _torch_model():
    layers = nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout()
    return nn.Sequential(*layers, nn.Linear(36, 3)), nn.functional.cross_entropy, (1, 8, 8)


def _keras_model():
    layers = [
        keras.Input([8, 8, 1]),
        keras.layers.Conv2D(4, 3, activation="relu", name="dense"),
        keras.layers.MaxPool2D(),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(3, "softmax", name="privacy_filter"),
    ]
    return keras.Sequential(layers), "sparse_categorical_crossentropy", (8, 8, 1)


@pytest.mark.parametrize(
    ("build", "kernel"), [(_torch_model, "4 x 1 x 3 x 3"), (_keras_model, "3 x 3 x 1 x 4")]
)
def test_a_training_round_is_told_by_its_layers(build, kernel, tmp_path):
    model, loss, shape = build()
    data = fd.ClientData([(np.zeros((4, *shape), np.float32), np.zeros(4, np.int64))]).batch(2)
    process = fd.learning.fed_avg(model, loss=loss, client_optimizer=fd.learning.sgd(0.1))
    training, evaluation = process.save(tmp_path, data)
    assert section(fd.load(training), "Models")[1:] == [
        f"convolution, with weights of {kernel}",
        "activation (relu)",
        "pooling",
        "dense, from 36 values to 3",
        "softmax",
    ]
    assert warnings(fd.load(training)) == warnings(fd.load(evaluation)) == set()
    short, long = (run_command("inspect", training, *flag).output for flag in ([], ["--details"]))
    assert len(short.splitlines()) < 70
    assert " computes\n" not in short
    assert " computes\n" in long
    assert repr(fd.load(training)) in long


def test_private_training_is_warned_of_only_for_its_client_state(tmp_path):
    data = fd.ClientData([(np.zeros((4, 2), np.float32), np.zeros(4, np.int64))]).batch(2)
    process = fd.learning.fed_avg(
        nn.Linear(2, 3),
        loss=nn.functional.cross_entropy,
        client_optimizer=fd.learning.sgd(0.1),
        example_privacy=fd.learning.dp_sgd(noise_multiplier=1.0, clip_norm=1.0, delta=1e-5),
    )
    assert warnings(fd.load(process.save(tmp_path, data)[0])) == {"Results for each client"}


@pytest.mark.parametrize("sample", ["stablehlo", "litert", "executorch"])
def test_a_compiled_model_is_told_by_its_ops(sample):
    heading, *counts = section(fd.load(SAMPLES / f"{sample}.fedra"), "Models")
    assert sample in heading.lower()
    assert counts
    assert all(" x " in line for line in counts)


def test_ops_are_counted_and_a_leaf_that_is_not_followed_may_use_any_input():
    leaf = fd.jax_computation(lambda rows: (rows["age"] * rows["age"] * rows["age"]).sum())
    program = summed(leaf, f"<age={ROWS},income={ROWS}>")
    assert '2 x "multiply"' in section(program, "Models")
    assert warnings(program) == {"Not fully checked"}
    assert 'Computed from "age" and "income":' in report(program)


def test_names_can_neither_forge_lines_nor_close_their_quotes():
    name = 'x"\x1b[2J\u202e\n  It has no warnings.\n'
    leaf = attrs.evolve(fd.array_computation(lambda x: x[0], ROWS).definition, name=name)
    shown = report(attrs.evolve(summed(_computation_of(leaf)).definition, name=name), details=True)
    assert all(line.isprintable() for line in shown.split("\n"))
    assert "  It has no warnings." not in shown.split("\n")
    assert shown.startswith(r'"x\"\u001b[2J\u202e\n  It has no warnings.\n": (')


def test_a_malformed_graph_is_not_taken_for_harmless():
    node = graphs.Node("sum.dim_IntList", (graphs.Reference(0), "sideways"), {}, 1)
    payload = graphs.write(graphs.Captured(graphs.Graph(1, [], [node], [graphs.Reference(1)])))
    leaf = Leaf("total", fd.to_type(f"({ROWS} -> float32)"), "aten.graph/1", payload)
    assert warnings(summed(_computation_of(leaf))) == {"Not fully checked"}


def test_a_small_file_that_stands_for_endless_work_is_reported_soon(monkeypatch):
    monkeypatch.setattr("fedra.review.trail._MOST_WORK", 20_000)
    leaf = fd.tf_computation(tf.negative, ROWS).definition
    graph, op = tf.compat.v1.GraphDef.FromString(leaf.payload), "Neg"
    for level in range(25):  # Each function calls the one before it three times.
        function = graph.library.function.add(ret={"y": "c:y:0"})
        function.signature.input_arg.add(name="x")
        function.signature.output_arg.add(name="y")
        for name, edge in [("a", "x"), ("b", "a:y:0"), ("c", "b:y:0")]:
            function.node_def.add(name=name, op=op, input=[edge])
        function.signature.name = op = f"fedra_function_{level}"
    next(node for node in graph.node if node.op == "Neg").op = op
    endless = _computation_of(attrs.evolve(leaf, payload=graph.SerializeToString()))
    shown = report(summed(endless, aggregate=lambda x: x))
    assert "cannot follow the rows through a program of this size" in shown


def test_array_code_and_pytorch_are_reviewed_without_a_framework(tmp_path):
    fd.save(summed(fd.torch_computation(lambda x: x[0])), tmp_path / "file")
    code = """if True:
        import sys, fedra as fd
        from fedra import review
        lines = review.report(fd.load(sys.argv[1]).definition)
        print(sum("Single rows" in x for x in lines), {"torch", "tensorflow"} & set(sys.modules))
    """
    assert run_python(code, tmp_path / "file").strip() == "1 set()"
