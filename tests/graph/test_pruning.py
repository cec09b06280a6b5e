"""Pruning gives a typed computation with the results of the whole."""

import attrs
import keras
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import ExecutionError, TypeCheckError
from fedra.formats.tensorflow import graph_defs
from fedra.graph import Graph, by_op, pruning
from tests.graph.random_graphs import RandomGraph, name_of, rows


@pytest.mark.parametrize("seed", range(25))
def test_pruning_a_random_graph_keeps_its_results(seed):
    random, model = np.random.default_rng(seed), RandomGraph.of_seed(seed)
    graph = Graph(model.computation())
    outputs = random.choice(list(model.steps), 3).tolist()
    whole = model.values({0: rows(0), 1: rows(1)})
    tapped = graph.prune(list(map(name_of, outputs)))(rows(0), rows(1))
    np.testing.assert_allclose(tapped, [whole[n] for n in outputs], atol=1e-5)

    # Other values at inner tensors show that those really are inputs now.
    fed = {n: rows(n) for n in [0, 1, *random.choice(list(model.steps), 2, replace=False)]}
    pruned = graph.prune(list(map(name_of, outputs)), inputs=list(map(name_of, fed)))
    expected = model.values(fed)
    np.testing.assert_allclose(pruned(*fed.values()), [expected[n] for n in outputs], atol=1e-5)
    ran = {node.name for node in Graph(pruned)} & set(map(name_of, model.steps))
    needed, pending = set(), list(outputs)
    while pending:
        if (number := pending.pop()) not in fed:
            needed.add(number)
            pending += model.steps[number][1] + model.steps[number][2]
    assert ran == set(map(name_of, needed))


def test_any_layer_of_a_keras_model_can_be_tapped_on_workers(remote):
    layers = [keras.layers.Dense(5, "relu", name="hidden"), keras.layers.Dense(2, name="head")]
    model = keras.Sequential([keras.Input((4,)), *layers])
    graph = Graph(fd.from_model(model))
    (hidden,) = graph.select(by_op("Relu"))
    features, head = graph.prune({"features": hidden}), graph.prune(inputs={"features": hidden})
    assert str(features.type_signature) == "(float32[?,4] -> <features=float32[?,5]>)"
    assert str(head.type_signature) == "(float32[?,5] -> float32[?,2])"
    at_clients = fd.federated_computation(
        lambda x: fd.federated_map(fd.loads(fd.dumps(features)), x), "{float32[?,4]}@CLIENTS"
    )
    tapped = at_clients([rows(0), rows(1)])[1]["features"]
    np.testing.assert_allclose(tapped, layers[0](rows(1)), atol=1e-6)
    np.testing.assert_allclose(head(features=tapped), model(rows(1)), atol=1e-6)


@fd.tf_computation("float32", "float32")
def guarded(x, y=2.0):
    tf.debugging.assert_positive(x)
    total = tf.Variable(1.0)
    total.assign_add(x)
    return {"sum": tf.add(total, y, name="sum"), "twice": tf.multiply(x, 2, name="twice")}


def test_required_nodes_run_only_if_they_are_kept():
    graph = Graph(guarded)
    assert graph.prune("twice")(-1) == -2
    assert graph.prune("sum")(x=3) == 6
    assert graph.prune()(3) == {"sum": 6, "twice": 6}
    for checked in (graph.prune("twice", keep=by_op("Assert", "If")), graph.prune()):
        with pytest.raises(ExecutionError, match="x > 0"):
            checked(-1)


def test_a_shape_that_a_new_input_decides_is_left_open():
    reshaped = fd.tf_computation(
        lambda x: tf.reshape(x, tf.constant([2, 3], name="shape")), "int32[6]"
    )
    graph = Graph(reshaped)
    pruned = graph.prune(inputs=[*graph.inputs, "shape"])
    assert str(pruned.type_signature.result) == "int32[?,?]"
    assert pruned(range(6), [3, 2]).shape == (3, 2)


def test_sequences_stay_parameters():
    @fd.tf_computation("int32*")
    def negated_total(numbers):
        return -tf.identity(numbers.reduce(0, lambda a, b: a + b), name="total")

    assert Graph(negated_total).prune("total")([1, 2, 3]) == 6


@pytest.mark.parametrize(
    ("arguments", "error", "problem"),
    [
        ({"outputs": "sum", "inputs": "twice"}, TypeCheckError, "also depend on fedra_input_0"),
        ({"outputs": by_op("VarHandleOp")}, TypeCheckError, "is a resource, which cannot"),
        ({"outputs": by_op("Conv2D")}, TypeCheckError, "No node with an output matches"),
        ({"outputs": "sum:1"}, KeyError, "outputs are sum:0"),
        ({"inputs": ["sum", "sum:0"]}, TypeCheckError, "twice"),
    ],
)
def test_a_cut_that_cannot_work_is_explained(arguments, error, problem):
    with pytest.raises(error, match=problem):
        Graph(guarded).prune(**arguments)


def chain_of(length):
    """Tracing so many ops would take far longer than any of the tools does."""
    base = fd.tf_computation(lambda x: x, "float32")
    graph = graph_defs.parse(base.definition.payload)
    (output,) = (node for node in graph.node if node.input[:1] == ["fedra_input_0"])
    for number in reversed(range(length)):
        source = f"n{number - 1}" if number else "fedra_input_0"
        graph.node.append(pruning.identity(f"n{number}", [source], "float32"))
        graph.node[-1].op = "Atan" if number == 1 else "Neg"
    output.input[0] = f"n{length - 1}"
    return base._derived(attrs.evolve(base.definition, payload=graph.SerializeToString()))


@pytest.mark.parametrize("length", [5000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_a_chain_far_deeper_than_the_recursion_limit(length):
    chain = chain_of(length)
    graph = Graph(chain)
    assert [node.name for node in graph.select(by_op("Neg"))][-1] == f"n{length - 1}"
    assert len(graph.search("n0", towards="both")) == len(graph)
    assert graph.to_dot().count("->") == length + 3
    assert len(Graph(graph.prune(f"n{length - 2}"))) == length + 2
    assert graph.prune(inputs=f"n{length - 4}")(3) == -3
    (main,) = fd.compiler.partition(chain, ["litert", "tensorflow"]).subgraphs
    assert (main.offloaded, main.total, main.partitions) == (length - 1, length, 2)
