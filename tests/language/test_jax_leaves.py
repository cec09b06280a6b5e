import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedra as fd
from fedra.arrays.extensions import checked
from fedra.errors import BackendError, TypeCheckError
from fedra.formats.effects import STABLEHLO_FORMAT, effects_of
from fedra.language import jax_leaves
from fedra.planner.plans import plan_for
from tests.backends import models
from tests.backends.models import assert_close, at_clients, backends_in, run
from tests.support.comparing import assert_same
from tests.support.workers import run_python


@fd.jax_computation("float32[?,12]")
def mlp(x):
    return jax.nn.softmax(jax.nn.relu(x @ models.W1 + models.B1) @ models.W2)


@pytest.mark.parametrize("backend", [None, "iree"])
def test_it_runs_at_any_batch_size(backend):
    assert str(mlp.type_signature) == "(float32[?,12] -> float32[?,4])"
    for rows in (models.ROWS, models.ROWS[:1]):
        value, report = run(backend, mlp, rows)
        assert_close(value, models.mlp_in_numpy(rows))
        assert backends_in(report) == {backend or "xla"}


def test_it_is_saved_mapped_and_sent_to_workers(remote):
    loaded = fd.loads(fd.dumps(mlp))
    assert_close(at_clients(loaded)([models.ROWS] * 3), [models.mlp_in_numpy(models.ROWS)] * 3)


def test_structs_gradients_and_sizes_that_must_be_equal():
    @fd.jax_computation("<w=float32[2],b=float32>", "<x=float32[?,2],y=float32[?]>", "int32")
    def gradient(weights, batch, unused):
        def loss(p):
            return jnp.mean((batch.x @ p["w"] + p["b"] - batch.y) ** 2)

        return {"rows": batch.x.shape[0], "slope": jax.grad(loss)(weights)}

    value = gradient({"w": [1, 0], "b": 0}, {"x": [[1, 2], [3, 4]], "y": [0, 0]}, 0)
    slope = {"w": np.float32([10, 14]), "b": np.float32(4)}
    assert_same(value, {"rows": np.int32(2), "slope": slope})
    with pytest.raises(BackendError, match="Module shape refinement failed"):
        gradient({"w": [1, 0], "b": 0}, {"x": [[1, 2], [3, 4]], "y": [0]}, 0)


def test_sizes_that_need_not_be_equal_are_free():
    outer = fd.jax_computation(lambda a, b: jnp.outer(a, b), "int32[?]", "int32[?]")
    assert outer([1, 2], [3, 4, 5]).tolist() == [[3, 4, 5], [6, 8, 10]]


def test_64_bits_are_kept_without_changing_the_users_jax():
    assert fd.jax_computation(lambda x: x + 1e-12, "float64")(1) == 1 + 1e-12
    assert fd.jax_computation(lambda x: x * 2)(np.int64(2**40)) == 2**41
    assert jnp.asarray(1.0).dtype == np.float32


def test_seeded_draws_and_linear_algebra_are_jaxs_own():
    def draw(seed):
        matrix = jax.random.normal(jax.random.key(seed), (3, 3))
        return jnp.linalg.inv(matrix), jax.lax.top_k(matrix[0], 2)[0], jax.scipy.special.erf(matrix)

    computation = fd.jax_computation(draw, "int32")
    assert_same(computation(7), tuple(map(np.asarray, draw(7))), 1e-5)
    assert not effects_of(computation.definition)


def test_it_is_fused_with_its_loop_and_mixes_with_tensorflow():
    add = fd.jax_computation(lambda total, batch: total + batch.sum(), "float32", "float32[?]")
    halve = fd.tf_computation(lambda x: x / 2, "float32")
    fold = fd.federated_computation(lambda rows: fd.sequence_reduce(rows, 0.0, add), "float32[?]*")
    mixed = fd.federated_computation(lambda rows: halve(fold(rows)), "float32[?]*")
    clients = [[[1, 2], [3]], [[4, 5]]]
    value, report = run(None, at_clients(fold), clients)
    assert (value, report.stages[-1].path) == ([6, 9], "fused")
    value, report = run(None, at_clients(mixed), clients)
    assert (value, report.stages[-1].backends) == ([3, 4.5], ("xla", "tensorflow"))


def test_the_digest_is_the_same_in_another_process():
    code = """
        import fedra as fd
        print(fd.jax_computation(lambda x: x * 2, "float32[?]").definition.digest)
    """
    assert run_python(code) == fd.jax_computation(lambda x: x * 2, "float32[?]").definition.digest


@pytest.mark.parametrize("type_", ["str", "float32*", "float32[...]"])
def test_what_jax_cannot_take_is_refused(type_):
    with pytest.raises(TypeCheckError, match="tensors of numbers whose rank is known"):
        fd.jax_computation(lambda x: x, type_)


def formats_in(computation):
    return {x.format for stage in plan_for(computation.definition).stages for x in stage.leaves}


def test_a_plain_function_that_uses_jax_becomes_a_leaf_and_captures_values():
    @fd.federated_computation("<w=float32[2],b=float32>@SERVER", "{float32[?,2]}@CLIENTS", "int64")
    def scores(model, rows, count):
        sent = fd.federated_broadcast(model)
        return fd.federated_map(
            lambda x: (jnp.maximum(jnp.dot(x, sent.w), sent.b).sum(), count + 1, sent), rows
        )

    assert formats_in(scores) == {STABLEHLO_FORMAT}
    first, second = scores({"w": [1, 10], "b": 5}, [[[1, 2], [1, 0]], [[3, 4]]], 2**40)
    assert (first[:2], second[:2]) == ((26, 2**40 + 1), (43, 2**40 + 1))
    assert_same(first[2], {"w": np.float32([1, 10]), "b": np.float32(5)})


def test_a_function_that_jax_caches_captures_for_each_leaf():
    @fd.federated_computation("float32", "float32")
    def twice(x, factor):
        scaled = jax.jit(lambda v: v * factor)
        once = fd.jax_computation(scaled, "float32")(x)
        return fd.jax_computation(lambda v: scaled(v) + 1, "float32")(once)

    assert twice(2, 3) == 19


def test_a_value_of_unknown_shape_is_not_captured():
    with pytest.raises(TypeCheckError, match=r"fixed shape, not float32\[\?\]. Pass it as an"):
        fd.federated_computation(
            lambda y: fd.jax_computation(lambda x: y + x, "float32[?]")(y), "float32[?]"
        )


def test_jax_can_still_map_operators_over_a_tree_of_traced_values():
    @fd.federated_computation("{int32}@CLIENTS", "{int32}@CLIENTS")
    def totals(a, b):
        return jax.tree.map(fd.federated_sum, {"a": a, "b": b})

    assert totals([1, 2], [3, 4]) == {"a": 3, "b": 7}


@fd.array_computation
def penalty(weights, strength):
    xp = weights.__array_namespace__()
    wide = xp.astype(weights, xp.float64)
    return strength * xp.astype(xp.mean(wide**2) + xp.max(wide), xp.float32)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("type_", ["float32[4]", "float32[?]"])
def test_gradients_go_through_a_called_array_computation(type_):
    slope = fd.jax_computation(lambda w: jax.grad(lambda v: penalty(v, 2.0) + v.sum())(w), type_)
    assert_same(slope([1, 2, 4, 3]), np.float32([2, 3, 7, 4]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_gradients_go_through_indexing_and_sorting():
    @fd.array_computation
    def ends(x):
        return x.__array_namespace__().sort(x)[np.array([0, -1, -1])].sum()

    slope = fd.jax_computation(lambda w: jax.grad(lambda v: ends(v))(w), "float32[3]")
    assert_same(slope([5, 9, 2]), np.float32([0, 2, 1]))


def test_a_called_computation_keeps_its_own_dtypes():
    largest = fd.array_computation(lambda x: x.argmax() + 2**40)
    both = fd.jax_computation(lambda x: (largest(x), jnp.zeros(1)), "float32[3]")
    assert_same(both([1, 5, 2]), (np.int64(2**40 + 1), np.float32([0])))


def test_a_check_that_constants_settle_is_honoured():
    pick = fd.array_computation(lambda x, i: x[i], "int32[3]", "int32")
    ends = fd.array_computation(lambda x: x[np.array([0, -1])], "int32[3]")
    beyond = fd.array_computation(lambda x: x[np.array([3])], "int32[3]")
    assert fd.jax_computation(lambda x: ends(x), "int32[3]")([4, 5, 6]).tolist() == [4, 6]
    first = fd.array_computation(lambda x: x[0], "int32[?]")
    assert fd.jax_computation(lambda x: first(x), "int32[?]")([4, 5]) == 4
    with pytest.raises(TypeCheckError, match=r"out of range.* would always fail"):
        fd.jax_computation(lambda x: beyond(x), "int32[3]")
    with pytest.raises(TypeCheckError, match=r"cannot make the check 'An index is out of range"):
        fd.jax_computation(lambda x: pick(x, x[0]), "int32[3]")


def test_what_a_jax_leaf_cannot_call_is_refused_by_name():
    @fd.array_computation
    def positive(x):
        return checked(x, x > 0, "It is not positive.")

    @fd.array_computation
    def filtered(x):
        return x[x > 0]

    with pytest.raises(TypeCheckError, match=r"cannot call positive: .*'It is not positive.'"):
        fd.jax_computation(lambda x: positive(x), "float32[2]")
    with pytest.raises(TypeCheckError, match=r"cannot call filtered: .*compress"):
        fd.jax_computation(lambda x: filtered(x), "float32[2]")
    with pytest.raises(TypeCheckError, match="cannot call mlp"):
        fd.jax_computation(lambda x: mlp(x), "float32[2,12]")
    with pytest.raises(TypeCheckError, match=r"penalty.weights has the wrong type"):
        fd.jax_computation(lambda x: penalty.specialize("float32[2]", "float32")(x, 1), "int32[2]")


def test_part_of_a_64_bit_leaf_can_run_in_the_users_own_mode():
    def model(key, w):
        return jax.grad(lambda v: jnp.sum(jax.random.normal(key, (3,)) * v + jnp.zeros(3)))(w)

    def step(seed, total, w):
        key = jax.random.key((seed >> 32).astype(np.int32))
        with jax_leaves.users_own_mode():
            slope, narrow = model(key, w), jnp.zeros(1)
        return total + slope, narrow, jnp.zeros(1)

    value = fd.jax_computation(step, "int64", "float64[3]", "float32[3]")(7 << 32, [0] * 3, [1] * 3)
    draws = np.asarray(jax.random.normal(jax.random.key(7), (3,)), np.float64)
    assert_same(value, (draws, np.float32([0]), np.float64([0])), 1e-6)


def test_a_symbolic_size_can_be_used_in_both_modes():
    def step(count, x):
        with jax_leaves.users_own_mode():
            total, _ = jax.lax.scan(lambda total, row: (total + row, None), x[0], x)
            mean = total / x.shape[0]
        return mean, count + jnp.asarray(x.shape[0])

    value = fd.jax_computation(step, "int64", "float32[?]")(2**40, [1, 2, 5])
    assert_same(value, (np.float32(3), np.int64(2**40 + 3)))


def test_a_list_of_numbers_is_a_tree_that_is_not_repeated():
    assert fd.jax_computation(lambda x: jax.tree.map(jnp.negative, x))([1.0, 2.0]) == [-1, -2]
    with pytest.raises(TypeCheckError, match="pass a NumPy array"):
        fd.jax_computation(lambda x: x * 2)([1.0, 2.0])
