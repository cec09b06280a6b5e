import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedra as fd
from fedra.errors import BackendError, TypeCheckError
from fedra.formats.effects import effects_of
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


def test_values_from_outside_are_refused():
    with pytest.raises(TypeCheckError, match="Pass it as an argument"):
        fd.federated_computation(
            lambda y: fd.jax_computation(lambda x: y + x, "float32")(y), "float32"
        )


def test_a_list_of_numbers_is_a_tree_that_is_not_repeated():
    assert fd.jax_computation(lambda x: jax.tree.map(jnp.negative, x))([1.0, 2.0]) == [-1, -2]
    with pytest.raises(TypeCheckError, match="pass a NumPy array"):
        fd.jax_computation(lambda x: x * 2)([1.0, 2.0])
