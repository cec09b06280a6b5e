"""A value that TensorFlow refuses is an error on each backend."""

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import ExecutionError, FedraError
from tests.backends.models import ARMNN, COMPILERS, assert_close, at_clients

ROW = np.float32([3, 1, 2])
GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def in_a_loop(i):
    return tf.while_loop(lambda n, _: n < i, lambda n, x: (n + 1, x + tf.gather(ROW, n)), (0, 0.0))


def in_a_condition(i):
    return tf.while_loop(lambda n: tf.gather(ROW, n) > 1, lambda n: [n + 1], [i])


def in_a_list(i):
    return tf.TensorArray(tf.float32, 3, element_shape=()).unstack(ROW).read(i)


# A function of one integer, a value that it takes, and one that it refuses.
COMMON = {
    "gather": (lambda i: tf.gather(GRID, i, axis=1), 2, 3),
    "subscript": (lambda i: tf.constant(GRID)[:, i], 2, 3),
    "division": (lambda i: 7 // i, -2, 0),
    "loop": (in_a_loop, 3, 4),
}
OTHERS = {
    "ellipsis": (lambda i: tf.constant(GRID)[None, ..., i], -3, -4),
    "condition": (in_a_condition, 0, 2),
    "branch": (lambda i: tf.cond(i < 5, lambda: tf.gather(ROW, i), lambda: 0.0), 9, 4),
    "call": (lambda i: tf.function(lambda n: 7 % n, autograph=False)(i), 2, 0),
    "gather_nd": (lambda i: tf.gather_nd(GRID, [[i, 2]]), 1, 2),
    "scatter_nd": (lambda i: tf.scatter_nd([[i]], [1.0], [3]), 2, 3),
    "update": (lambda i: tf.tensor_scatter_nd_update(ROW, [[i]], [9.0]), 0, -1),
    "slice": (lambda i: tf.slice(ROW, [i], [2]), 1, 2),
    "list": (in_a_list, 2, 3),
    "segments": (lambda i: tf.math.unsorted_segment_sum(ROW, [0, i, 1], 2), -1, 2),
    "label": (lambda i: tf.nn.sparse_softmax_cross_entropy_with_logits([0, i], GRID), 2, 3),
    "bincount": (lambda i: tf.raw_ops.Bincount(arr=[i, 1], size=3, weights=ROW[:2]), 2, -1),
    "permutation": (lambda i: tf.math.invert_permutation([i, 0, 1]), 2, 1),
    "reverse": (lambda i: tf.reverse_sequence(GRID, [i, 1], 1, 0), 3, 4),
    "band": (lambda i: tf.linalg.band_part(GRID, i, 0), 2, 3),
    "inverse": (lambda i: tf.linalg.inv([[1.0, 2.0], [2.0, tf.cast(i, tf.float32)]]), 3, 4),
    "sparse": (lambda i: tf.raw_ops.SparseToDense(
        sparse_indices=[1, i], output_shape=[3], sparse_values=ROW[:2], default_value=0.0
    ), 2, 1),
    "power": (lambda i: 2**i, 3, -1),
}  # fmt: skip
CASES = COMMON | OTHERS


def leaf_of(function):
    return fd.tf_computation(tf.autograph.experimental.do_not_convert(function), "int32")


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *(("xla", case) for case in CASES),
        *((backend, case) for backend in ("litert", "iree") for case in COMMON),
    ],
)
def test_a_bad_value_is_an_error_and_a_good_one_is_not(backend, case):
    function, good, bad = CASES[case]
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(function, autograph=False)(tf.constant(bad))
    leaf = leaf_of(function)
    with fd.local(backends=backend):
        assert_close(leaf(good), function(tf.constant(good)))
        with pytest.raises(FedraError):
            leaf(bad)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["litert", "iree"])
@pytest.mark.parametrize("case", OTHERS)
def test_checks_do_not_keep_a_leaf_from_a_backend(backend, case):
    function, good, bad = CASES[case]
    leaf = leaf_of(function)
    with fd.local(backends=f"{backend}:allow=unchecked"):
        try:
            leaf(good)
        except FedraError:
            good = None
    with fd.local(backends=backend):
        if good is not None:
            assert_close(leaf(good), function(tf.constant(good)))
        with pytest.raises(FedraError):
            leaf(bad)


def test_a_fused_stage_names_the_client_and_the_op():
    pick = leaf_of(lambda i: tf.gather(ROW, i))

    @fd.federated_computation("{int32*}@CLIENTS")
    def totals(indices):
        return fd.sequence_sum(fd.sequence_map(pick, indices))

    with fd.local(backends="xla") as runtime:
        assert [stage.path for stage in runtime.explain(totals).stages] == ["fused"]
        assert totals([[0, 1], [2], []]) == [4, 2, 0]
        with pytest.raises(ExecutionError, match=r"(?s)client 1.*GatherV2 got an index"):
            totals([[0, 1], [3, 2], []])


def test_the_checks_can_be_turned_off():
    with fd.local(backends="xla:allow=unchecked"):
        assert at_clients(leaf_of(lambda i: tf.gather(ROW, i)))([7]) == [2]  # XLA clamps it.


@pytest.mark.parametrize("backend", COMPILERS)
def test_a_failed_assertion_gives_no_number(backend):
    checked = fd.tf_computation(lambda x: tf.debugging.check_numerics(x, "bad") + 1, "float32")
    with fd.local(backends=backend), pytest.raises(FedraError, match="would check nothing"):
        checked(np.nan)


@pytest.mark.parametrize("backend", [ARMNN])
def test_arm_nn_runs_what_tensorflow_has_checked(backend):
    second = fd.tf_computation(lambda x: tf.slice(x, [1], [1]) + 1, "float32[?]")
    with fd.local(backends=backend):
        assert second([1, 2]).tolist() == [3]
        with pytest.raises(ExecutionError):
            second([1])


def test_iree_treats_indices_out_of_range_as_jax_does():
    def lookups(i):
        row = jnp.asarray(ROW)
        return row.at[i].get(mode="clip"), row.at[i].add(10, mode="drop")

    indices = np.int32([1, 3, 10**8])
    with fd.local(backends="iree"):
        picked, added = fd.jax_computation(lookups, "int32[3]")(indices)
    assert (picked.tolist(), added.tolist()) == ([1, 2, 2], [3, 11, 2])
