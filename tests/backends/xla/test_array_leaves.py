"""Array leaves on XLA, and programs that need no framework but JAX."""

import jax
import numpy as np
import pytest

import fedra as fd
from fedra.arrays.extensions import checked
from fedra.errors import InvalidValueError, SumOverflowError
from tests.backends.models import at_clients, backends_in, run
from tests.support.workers import run_python


@fd.array_computation("int64")
def bounded(x):
    x = checked(x, x > 0, "It is not positive.", InvalidValueError)
    return checked(x, x % 2 == 1, "It is even.", SumOverflowError) << 40


def test_a_leaf_alone_raises_the_error_of_its_first_failed_check():
    value, report = run("xla", bounded, 3)
    assert (value, backends_in(report)) == (3 * 2**40, {"xla"})
    with pytest.raises(InvalidValueError, match="bounded: It is not positive"):
        run("xla", bounded, 0)
    with pytest.raises(SumOverflowError, match="bounded: It is even"):
        run("xla", bounded, 2)


def test_a_fused_leaf_fails_with_its_own_error_and_names_the_client():
    value, report = run("xla", at_clients(bounded), [1, 3])
    assert (value, report.stages[0].path) == ([2**40, 3 * 2**40], "fused")
    with pytest.raises(SumOverflowError, match=r"client 2.*It is even"):
        run("xla", at_clients(bounded), [1, 3, 4, 5])


def test_a_shape_that_depends_on_values_is_left_to_numpy():
    positive = fd.array_computation(lambda x: x[x > 0].sum(), "int32[3]")
    assert "compress" in fd.backends.XLA().why_not(positive.definition)
    value, report = run("xla", at_clients(positive), [[1, -2, 3]])
    assert (value, backends_in(report), report.stages[0].fallbacks) == ([4], {"numpy"}, ())


def test_large_integer_powers_wrap():
    power = fd.array_computation(lambda x, y: x**y, "uint32[3]", "uint32[3]")
    bases, exponents = [3, 2, 7], [100, 64, 2**31]
    expected = [pow(x, y, 2**32) for x, y in zip(bases, exponents, strict=True)]
    assert run("xla", power, bases, exponents)[0].tolist() == expected


def test_the_users_jax_settings_neither_matter_nor_change():
    scaled = fd.array_computation(lambda x, y: x * y, "float64[2,2]", "float64[2]")
    jax.config.update("jax_numpy_rank_promotion", "raise")
    try:
        value, report = run("xla", scaled, [[1, 2], [3, 4]], [1 + 1e-12, 10])
    finally:
        jax.config.update("jax_numpy_rank_promotion", "allow")
    assert (value.tolist(), backends_in(report)) == (
        [[1 + 1e-12, 20], [3 * (1 + 1e-12), 40]],
        {"xla"},
    )
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("backend", ["xla:fast_math=true", "xla:zero_copy=false"])
def test_a_quick_sum_that_overflows_is_noticed(backend):
    mean = fd.federated_computation(fd.federated_mean, "{float32[2000]}@CLIENTS")
    np.testing.assert_allclose(run(backend, mean, np.full((2, 2000), 3e38), threads=1)[0], 3e38)


def test_jax_and_array_leaves_never_import_tensorflow(tmp_path):
    code = """
        import asyncio, sys
        import fedra as fd, jax.numpy as jnp, numpy as np
        add = fd.jax_computation(lambda t, x: t + jnp.sum(x), "float32[2000]", "float32[?]")
        double = fd.array_computation(lambda x: 2 * x)

        @fd.federated_computation("{float32[?]*}@CLIENTS")
        def mean(rows):
            totals = fd.sequence_reduce(rows, np.zeros(2000, np.float32), add)
            return fd.federated_mean(fd.federated_map(double, totals))

        for backends in [None, *sys.argv[1:]]:
            with fd.local(backends=backends, threads=1) as runtime:
                runtime.explain(mean)
                result = asyncio.run(runtime.run(mean, [[[1, 2], [3]], [[4]]]))
            stage = result.report.stages[0]
            print(result.value[0], stage.path, *stage.backends)
        print(*{"tensorflow", "keras"} & sys.modules.keys())
    """
    output = run_python(code, f"xla:cache_dir={tmp_path}", f"iree:cache_dir={tmp_path}")
    assert output.splitlines() == ["10.0 fused xla", "10.0 fused xla", "10.0 general iree numpy"]
