"""A leaf that a backend takes only part of is split, and gives the same results."""

import attrs
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.backends import LiteRT, TensorFlow
from fedra.errors import BackendError, ExecutionError
from tests.backends.models import COMPILERS, assert_close, at_clients, backends_in, run
from tests.graph.random_graphs import RandomGraph, name_of, rows

BOTH = ["litert", "tensorflow"]
# LiteRT's table says that the first fails, and does not list the second.
STAYING = {"Atan", "Asinh"}


@fd.tf_computation("float32[?,4]")
def sandwich(x):
    return tf.tanh(tf.atan(tf.sin(x) + 1)) * tf.cos(x)


def sandwich_in_numpy(x):
    return np.tanh(np.arctan(np.sin(x) + 1)) * np.cos(x)


def most_runs_on_a_path(model):
    """No split can have fewer partitions than a path has separate runs of offloaded ops."""
    # For each value, the most runs on a path to it that ends outside a run, and inside one.
    best = {0: (0, -1), 1: (0, -1)}
    for number, (op, reads, waits) in model.steps.items():
        outside, inside = (max(best[n][side] for n in reads + waits) for side in (0, 1))
        if op in STAYING:
            outside, inside = max(outside, inside), -1
        elif op != "Identity":
            outside, inside = -1, max(outside + 1, inside)
        best[number] = outside, inside
    return max(map(max, best.values()))


@attrs.frozen(kw_only=True)
class QuickLiteRT(LiteRT):
    """Goes by LiteRT's table, but runs its parts on TensorFlow, which compiles them sooner."""

    def compile(self, leaf):
        return TensorFlow().compile(leaf)


@attrs.frozen(kw_only=True)
class BrokenLiteRT(LiteRT):
    def compile(self, leaf):
        raise OSError("The device is gone.")


@pytest.mark.parametrize("seed", range(30))
def test_splitting_a_random_graph_keeps_its_results(seed):
    model = RandomGraph.of_seed(seed, size=24)
    computation, backends = (
        model.computation(),
        ["litert" if seed < 5 else QuickLiteRT(), "tensorflow"],
    )
    value, report = run(backends, computation, rows(0), rows(1))
    expected = model.values({0: rows(0), 1: rows(1)})
    assert_close(value, [expected[n] for n in model.results], 1e-4)

    found = fd.compiler.partition(computation, backends)
    ops = {name_of(n): op for n, (op, _, _) in model.steps.items() if op != "Identity"}
    if "Atan" not in ops.values():  # Nothing is known to fail, so LiteRT gets it whole.
        assert found.parts == (("litert", tuple(ops)),)
        return
    assert (backends_in(report), report.stages[0].fallbacks) == (set(BOTH), ())
    assert found.backends == {name: BOTH[op in STAYING] for name, op in ops.items()}
    assert found.subgraphs[0].partitions == most_runs_on_a_path(model)
    part_of = {name: index for index, (_, names) in enumerate(found.parts) for name in names}
    for number, (_, reads, waits) in model.steps.items():
        for needed in reads + waits:
            assert part_of.get(name_of(needed), 0) <= part_of.get(name_of(number), len(ops))


def test_the_report_says_what_stayed_and_why():
    found = fd.compiler.partition(sandwich, BOTH)
    lines = [
        "main: 5 of 6 ops offloaded, in 2 partitions",
        "  1 stayed: op Atan has no float32 on litert",
    ]
    assert str(found).splitlines() == lines
    assert [backend for backend, _ in found.parts] == ["litert", "tensorflow", "litert"]
    assert found.to_dot().count('fillcolor="#') == 6 + 2
    with fd.local(backends=BOTH) as runtime:
        explained = str(runtime.explain(at_clients(sandwich))).splitlines()
    assert explained[:2] == [
        "stage 1 at local: general path (a leaf is split between backends)",
        "  sandwich on litert + tensorflow",
    ]
    assert explained[3:] == [f"    {line}" for line in lines]


@pytest.mark.parametrize("backend", COMPILERS)
def test_each_compiler_takes_its_part(backend):
    @fd.tf_computation("float32[?,4]")
    def through_text(x):
        return tf.sin(tf.strings.to_number(tf.as_string(x * 2, precision=7))), tf.constant(7), x

    value, report = run([backend, "tensorflow"], at_clients(through_text), [rows(0), rows(1)])
    assert_close(value[1][0], np.sin(2 * rows(1)))
    assert (value[1][1], value[1][2].tolist()) == (7, rows(1).tolist())
    assert backends_in(report) == {backend, "tensorflow"}


def test_ops_that_share_a_variable_stay_together_with_what_lies_between():
    @fd.tf_computation("float32")
    def counter(x):
        total = tf.Variable(1.0)
        total.assign_add(tf.sin(x))
        total.assign(tf.square(total))
        return tf.cos(total)

    value, report = run(BOTH, counter, 0.5)
    assert_close(value, np.cos((1 + np.sin(0.5)) ** 2))
    assert backends_in(report) == set(BOTH)
    found = fd.compiler.partition(counter, BOTH)
    assert [found.backends[name] for name in ("Sin", "Square", "Cos")] == [*BOTH, "litert"]
    assert any("share a variable" in reason for reason in found.subgraphs[0].reasons)


def test_an_assertion_still_guards_a_split_leaf():
    @fd.tf_computation("float32")
    def root(x):
        tf.debugging.assert_non_negative(x)
        return tf.sqrt(x)

    value, report = run(BOTH, root, 4)
    assert (value, backends_in(report)) == (2, set(BOTH))
    with pytest.raises(ExecutionError, match="x >= 0"):
        run(BOTH, root, -4)


def test_sequences_go_in_and_out_of_a_split_leaf():
    @fd.tf_computation("float32*", "float32")
    def scaled(numbers, x):
        factor = tf.exp(x)
        return numbers.map(lambda number: number * factor)

    value, report = run(BOTH, scaled, [1, 2], 1)
    assert_close(value, [np.e, 2 * np.e])
    assert backends_in(report) == set(BOTH)


def test_a_loop_goes_whole_and_is_reported_as_subgraphs():
    @fd.tf_computation("float32")
    def loops(x):
        (x,) = tf.while_loop(lambda y: y < 9, lambda y: (y * 2,), (x,), name="easy")
        return tf.while_loop(lambda y: y > 1, lambda y: (tf.atan(y) / 2,), (x,), name="hard")[0]

    assert_close(run(BOTH, loops, 1)[0], np.arctan(16) / 2)
    reports = fd.compiler.partition(loops, BOTH).subgraphs
    assert [(r.name, r.offloaded, r.total, r.partitions) for r in reports] == [
        ("main", 1, 2, 1),
        ("body of easy", 2, 2, 1),
        ("cond of easy", 1, 1, 1),
        ("body of hard", 0, 3, 0),
        ("cond of hard", 0, 1, 0),
    ]


def test_three_backends_each_take_what_those_before_them_leave():
    @fd.tf_computation("float32")
    def mixed(x):
        return tf.as_string(tf.atan(x + 1), precision=2)

    value, report = run(["litert", "xla", "tensorflow"], mixed, 0)
    assert (value, report.stages[0].backends) == (b"0.79", ("litert", "xla", "tensorflow"))


def test_splitting_can_be_turned_off_and_needs_a_next_backend():
    whole = ["litert:partition=false", "tensorflow"]
    assert backends_in(run(whole, sandwich, rows(0))[1]) == {"tensorflow"}
    (main,) = fd.compiler.partition(sandwich, whole).subgraphs
    assert (main.offloaded, main.partitions) == (0, 0)
    assert "it takes only whole leaves" in str(main)
    with pytest.raises(BackendError, match="litert: op Atan has no float32"):
        fd.compiler.partition(sandwich, "litert")


def test_an_unlisted_op_that_turns_out_to_fail_is_left_behind():
    value, report = run(BOTH, fd.tf_computation(lambda x: tf.asinh(x + 1), "float32"), 1)
    assert_close(value, np.arcsinh(2))
    assert backends_in(report) == set(BOTH)
    assert report.stages[0].fallbacks == ("litert could not run lambda: compiling failed",)


def test_if_a_part_fails_the_next_backend_runs_the_whole():
    value, report = run([BrokenLiteRT(), "tensorflow"], sandwich, rows(0))
    assert_close(value, sandwich_in_numpy(rows(0)))
    assert backends_in(report) == {"tensorflow"}
    assert report.stages[0].fallbacks == ("litert + tensorflow could not run sandwich: it failed",)
