"""A leaf's op graph: its nodes, filters, searches and drawing."""

import json
import shutil
import subprocess
from pathlib import Path

import attrs
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import FormatError, TypeCheckError
from fedra.graph import Filter, Graph, by_dtype, by_name, by_op, by_prefix


@fd.tf_computation("float32[?,4]")
def model(x):
    with tf.name_scope("body"):
        left, right = tf.split(tf.tanh(x, name="a"), 2, axis=1, name="halves")
        joined = tf.add(tf.sin(left, name="b"), tf.cos(right, name="c"), name="d")
    side = tf.exp(x, name="side")
    with tf.control_dependencies([side]):
        return tf.cast(joined, tf.int32, name="e")


GRAPH = Graph(model)
COMPUTING = ~by_op("Const", "Identity", "NoOp", "Placeholder")


def names(nodes):
    return [node.name.removeprefix("body/") for node in nodes]


def test_a_node_has_its_edges_dtypes_and_attributes():
    assert (GRAPH["body/c"].op, GRAPH["body/c"].inputs) == ("Cos", ("body/halves:1",))
    assert (GRAPH["e"].inputs, GRAPH["e"].control_inputs) == (("body/d:0",), ("side",))
    assert GRAPH["body/halves:1"].dtypes == ("float32", "float32")
    assert GRAPH["body/halves"].attributes == {"T": "float32", "num_split": 2}
    assert str(GRAPH.type_of("body/halves:1")) == "float32[?,2]"
    assert names(GRAPH.consumers("side")) == ["e"]
    assert GRAPH.consumers("side", control=False) == ()
    assert [str(GRAPH.type_of(n)) for n in GRAPH.inputs + GRAPH.outputs] == [
        "float32[?,4]",
        "int32[?,2]",
    ]
    assert "e" in GRAPH
    assert "f" not in GRAPH


def test_a_node_is_found_by_itself_its_name_or_its_tensor():
    node = GRAPH["body/halves"]
    for key in (node, node.name, node.outputs[1]):
        assert key in GRAPH
        assert GRAPH[key] is node
    with pytest.raises(TypeError, match="a node or its name"):
        GRAPH[0]


def test_nothing_can_be_changed():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        GRAPH["e"].op = "Neg"
    GRAPH["e"].attributes.clear()
    assert GRAPH["e"].attributes["DstT"] == "int32"


def test_nodes_are_in_execution_order():
    seen = set()
    for node in GRAPH:
        assert {GRAPH[name].name for name in node.inputs + node.control_inputs} <= seen
        seen.add(node.name)
    assert len(seen) == len(GRAPH)


@pytest.mark.parametrize(
    ("filter_", "expected"),
    [
        (by_name("side", "body/a"), "a side"),
        (by_prefix("body/") & ~by_op("Split", "AddV2"), "a b c"),
        (by_op("Sin") | by_dtype(np.int32), "b e"),
        (~~by_dtype(tf.int32, "resource"), "e"),
        (~(by_prefix("body/", "s") | by_name()), "e"),
    ],
    ids=repr,
)
def test_filters_combine_and_survive_saving(filter_, expected, tmp_path):
    assert sorted(names(GRAPH.select(filter_ & COMPUTING))) == expected.split()
    filter_.save(tmp_path / "filter.yaml")
    assert Filter.load(tmp_path / "filter.yaml") == filter_


def test_a_filter_of_format_1_still_loads():
    loaded = Filter.load(Path(__file__).parent / "samples/filter-1.yaml")
    assert loaded == (by_op("Sin", "Cos") | by_dtype("int32")) & ~by_name("body/b") & by_prefix(
        "body/"
    )
    assert names(GRAPH.select(loaded & COMPUTING)) == ["c"]


def test_a_filter_that_a_loop_builds_needs_no_recursion():
    filter_ = by_name()
    for number in range(2000):
        filter_ |= by_name(f"n{number}")
    assert names(GRAPH.select(filter_ | by_name("e"))) == ["e"]


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("op: Sin", "should have the line 'format: fedra.filter/1'"),
        ("format: fedra.filter/2\nop: Sin", "Upgrade Fedra"),
        ("format: fedra.filter/1\nop: Sin\nname: a", "exactly one of the keys"),
        ("format: fedra.filter/1\nop: Sin\nop: Cos", "line 3 has the duplicate key op"),
        ("format: fedra.filter/1\nname: [no]", "as text of its own, not as False"),
        ("format: fedra.filter/1\ndtype: float", "'float' is not a dtype"),
        ("format: fedra.filter/1\nnot: &loop {not: *loop}", "recursion"),
    ],
)
def test_a_bad_filter_file_says_what_is_wrong(text, problem, tmp_path):
    (tmp_path / "filter.yaml").write_text(text)
    with pytest.raises(FormatError, match=problem):
        Filter.load(tmp_path / "filter.yaml")


def test_mistakes_say_the_fix():
    with pytest.raises(TypeError, match="not with `and`"):
        _ = by_op("Sin") and by_op("Cos")
    with pytest.raises(TypeError, match="text of its own"):
        by_op(["Sin", "Cos"])
    with pytest.raises(KeyError, match="Did you mean body/halves"):
        GRAPH["halves"]
    with pytest.raises(ValueError, match="towards must be one of"):
        GRAPH.search("e", towards="up")
    with pytest.raises(TypeCheckError, match="Pass one of the tf_computations"):
        Graph(fd.federated_computation(lambda x: model(x), "float32[?,4]"))


@pytest.mark.parametrize(
    ("start", "options", "expected"),
    [
        ("e", {}, "e d side b c halves a"),
        ("e", {"control": False}, "e d b c halves a"),
        ("e", {"through": ~by_op("Sin", "Cos")}, "e d side b c"),
        ("side", {"towards": "outputs"}, "side e"),
        ("side", {"towards": "outputs", "control": False}, "side"),
        ("body/b", {"towards": "both"}, "b halves d a c e side"),
        (by_op("Sin", "Exp"), {"control": False}, "b side halves a"),
    ],
)
def test_search_is_breadth_first(start, options, expected):
    assert names(GRAPH.search(start, where=COMPUTING, **options)) == expected.split()


def test_calls_are_opened_up_and_a_loop_is_one_node():
    inner = tf.function(lambda x: tf.split(tf.sin(x, name="deep"), 2))

    @fd.tf_computation("float32[2]")
    def outer(x):
        first, second = fd.tf_computation(lambda y: inner(y), "float32[2]")(x)
        return tf.while_loop(lambda y: y[0] < 10, lambda y: (y * 2,), (second - first,))[0]

    graph = Graph(outer)
    assert not graph.select(by_op("PartitionedCall", "Mul"))
    (deep,) = graph.select(by_op("Sin"))
    np.testing.assert_allclose(graph.prune(deep)([0, 1]), np.sin([0, 1]), 1e-6)
    np.testing.assert_allclose(graph.prune()([0, 1]), [16 * np.sin(1)], 1e-6)


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_the_edges_and_keeps_text_as_text():
    odd = 'a"] <b>&amp; \\N'
    text = GRAPH.to_dot({"body/b": odd, "body/c": odd, "e": "tensorflow"})
    drawn = json.loads(subprocess.check_output(["dot", "-Tjson"], input=text, text=True))
    shown = {
        [step["text"] for step in shape["_ldraw_"] if "text" in step][-1]: shape
        for shape in drawn["objects"]
    }
    colour = {name: shape.get("fillcolor") for name, shape in shown.items()}
    assert colour["body/b"] == colour["body/c"] == colour[odd] != colour["e"] != colour["side"]
    styles = {(edge["tail"], edge["head"]): edge.get("style") for edge in drawn["edges"]}
    assert styles[shown["side"]["_gvid"], shown["e"]["_gvid"]] == "dashed"
    assert styles[shown["body/d"]["_gvid"], shown["e"]["_gvid"]] is None
