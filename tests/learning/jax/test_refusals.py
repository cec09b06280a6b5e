"""What JAX would get wrong in silence is refused, and a long wait is explained."""

import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax import numpy as jnp

import fedra as fd
from fedra.errors import ExecutionError, TypeCheckError

ONE = np.ones((), np.float32)


def process_of(loss):
    model = fd.learning.from_jax(loss, ONE)
    return fd.learning.fed_avg(model, client_optimizer=fd.learning.sgd(1.0))


@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x.shape[0] == 1,
        lambda x: x.shape[0] != 32,
        lambda x: x.shape == (1,),
        lambda x: x.size in (1, 2),
        lambda x: x.shape[0] % 2,
        lambda x: x.shape[0] == 1.0,
    ],
)
def test_a_branch_on_the_size_of_the_batch_is_refused(condition):
    process = process_of(lambda w, x: w * (x.sum() if condition(x) else x.max()))
    with pytest.raises(TypeCheckError, match="Python cannot branch on it"):
        process.computation(fd.ClientData([[1.0, 2.0, 3.0]]).batch(2))


def test_questions_about_sizes_that_have_one_answer_are_allowed():
    def loss(w, batch):
        x, y = batch
        assert x.shape == y.shape
        assert x.shape[0] != 0
        return w * jnp.where(jnp.asarray(x.shape[0]) == 1, 100.0, (x * y).mean())

    process, column = process_of(loss), np.array([1.0, 3.0, 5.0])
    scores = process.evaluate(process.initialize(), fd.ClientData([(column, column)]).batch(2))
    assert scores["loss"] == pytest.approx((1 + 9 + 100) / 3)


def test_jax_answers_as_it_always_does_outside_a_leaf():
    (size,) = jax.export.symbolic_shape("n")
    assert (size == 1, size != 1, bool(size % 2), size + size == 2 * size) == (0, 1, 1, 1)


@pytest.mark.parametrize(
    ("dtype", "fits", "wraps"),
    [("int64", 2**31 - 1, 2**31), ("int64", -(2**31), -(2**31) - 1), ("uint64", 2**32 - 1, 2**32)],
)
def test_integers_that_would_wrap_are_refused(dtype, fits, wraps):
    process = process_of(lambda w, x: w * x.astype("float32").mean())
    state = process.initialize()
    good, bad = (fd.ClientData([np.array([0, x], dtype)]).batch(1) for x in (fits, wraps))
    assert process.evaluate(state, good)["loss"] == pytest.approx(fits / 2)
    for call in (process.next, process.evaluate):
        with pytest.raises(ExecutionError, match=r"does not fit u?int32.*64-bit mode"):
            call(state, bad)


def test_large_integers_are_kept_in_64_bit_mode():
    with jax.enable_x64(True):
        process = process_of(lambda w, x: w * (x // 2**40).astype("float32").mean())
        state, _ = process.next(process.initialize(), fd.ClientData([np.array([2**42])]).batch(1))
        assert process.weights(state) == 1 - 4


def test_weights_that_would_wrap_are_refused():
    with pytest.raises(TypeCheckError, match="does not fit int32"):
        fd.learning.from_jax(lambda w, x: w[0] * x.mean(), (ONE, np.array([2**40])))


def test_running_statistics_are_not_trained_as_weights():
    of_linen = linen.BatchNorm(use_running_average=False).init(jax.random.key(0), np.ones((2, 3)))
    for weights in (of_linen, nnx.state(nnx.BatchNorm(3, rngs=nnx.Rngs(0)))):
        with pytest.raises(TypeCheckError, match="running statistics"):
            fd.learning.from_jax(lambda w, x: x.mean(), weights)


def test_compiling_for_many_sizes_of_batch_is_explained(caplog):
    caplog.set_level("WARNING", "fedra.backends")
    process = process_of(lambda w, x: w * x.mean())
    data = fd.ClientData([np.ones(rows) for rows in (17, 20, 23)])
    with fd.local(threads=1):
        process.evaluate(process.initialize(), data.batch(17, drop_remainder=True))
        assert not caplog.messages
        process.evaluate(process.initialize(), data.batch(17))
    assert "for 17 sizes of batch" in caplog.text
