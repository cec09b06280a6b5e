"""Array computations give what the array API standard's reference library gives."""

import array_api_strict
import ml_dtypes
import numpy as np
import pytest

import fedra as fd
from fedra.errors import InvalidValueError, TypeCheckError
from tests.arrays.expressions import CASES, MASKED_CASES, OF_INTEGERS

BACKENDS = ["numpy", "tensorflow", "xla", "torch"]
INTEGER_DTYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    with fd.local(backends=[request.param]):
        yield request.param


def by_the_standard(function, *operands):
    with np.errstate(all="ignore"):
        return np.from_dlpack(function(array_api_strict, *map(array_api_strict.asarray, operands)))


def computation_of(cases, *, rows=lambda x: x.shape[0]):
    """One computation for all the cases, so that a backend compiles only once."""

    def run(operands):
        xp = next(iter(operands.values()))[0].__array_namespace__()
        return {name: function(xp, *operands[name]) for name, (function, *_) in cases.items()}

    types = {
        name: tuple(fd.TensorType(x.dtype, (rows(x), *x.shape[1:])) for x in operands)
        for name, (_, *operands) in cases.items()
    }
    return fd.array_computation(run, types)


def named(cases):
    return {name.replace(" ", "_"): case for name, case in cases.items()}


def operands_of(cases):
    return {name: tuple(operands) for name, (_, *operands) in cases.items()}


def assert_standard(results, cases):
    for name, case in cases.items():
        expected = by_the_standard(*case)
        assert (results[name].dtype, results[name].shape) == (expected.dtype, expected.shape), name
        np.testing.assert_allclose(results[name], expected, rtol=2e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("rows", [lambda x: x.shape[0], lambda _: None], ids=["fixed", "unknown"])
def test_every_function(backend, rows):
    cases = named(CASES)
    assert_standard(computation_of(cases, rows=rows)(operands_of(cases)), cases)


def test_results_whose_shapes_depend_on_values(backend):
    cases = named(MASKED_CASES)
    assert_standard(computation_of(cases)(operands_of(cases)), cases)


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_clients_in_lockstep_get_what_each_would_alone(name):
    cases = named({key: case for key, case in CASES.items() if key != "searchsorted"})
    leaf = computation_of(cases, rows=lambda _: None)
    at_clients = fd.FederatedType(leaf.type_signature.parameter, fd.CLIENTS)
    mapped = fd.federated_computation(lambda x: fd.federated_map(leaf, x), at_clients)
    clients = [
        {key: (f, *(np.roll(x, client) for x in given)) for key, (f, *given) in cases.items()}
        for client in range(9)
    ]
    with fd.local(backends=[name], threads=1):
        results = mapped(list(map(operands_of, clients)))
    for result, own in zip(results, clients, strict=True):
        assert_standard(result, own)


def test_every_integer_dtype(backend):
    cases = {}
    for dtype in INTEGER_DTYPES:
        most, least = np.iinfo(dtype).max, np.iinfo(dtype).min
        x, y = np.array([most, least, 7, most - 2], dtype), np.array([3, 5, most, 1], dtype)
        for name in OF_INTEGERS:
            cases[f"{name}_{dtype}"] = (CASES[f"{name} of integers"][0], x, y)
        for name in ("abs", "sign", "negative", "min", "max", "argmax", "sum", "sort", "argsort"):
            cases[f"{name}_{dtype}"] = (lambda xp, x, name=name: getattr(xp, name)(x), x)
        cases[f"bits_{dtype}"] = (lambda xp, x: (~x >> 3) + (x << 1), x)
        cases[f"float_{dtype}"] = (lambda xp, x: xp.astype(x, xp.float64), x)
        cases[f"where_{dtype}"] = (lambda xp, x, y: xp.where(x > y, x, y)[::-1], x, y)
    results = computation_of(cases)(operands_of(cases))
    for name, case in cases.items():
        np.testing.assert_array_equal(results[name], by_the_standard(*case), name, strict=True)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bit_floats_are_summed_in_float32(backend, dtype):
    @fd.array_computation
    def summarize(x):
        xp = x.__array_namespace__()
        row = xp.sort(xp.sqrt(x[:4]) * 2)
        return xp.sum(x), xp.mean(x), xp.max(x), row @ row, xp.cumulative_sum(x)[-1]

    results = summarize(np.ones(4096, dtype))
    assert [x.dtype for x in results] == [dtype] * 5
    assert list(map(float, results)) == [4096, 1, 1, 16, 4096]


@pytest.mark.parametrize(
    ("function", "y", "message"),
    [
        (lambda x, y: x // y, 0, "divided by zero"),
        (lambda x, y: x % y, 0, "divided by zero"),
        (lambda x, y: x**y, -1, "negative power"),
        (lambda x, y: x << y, 32, "by 0 to 31 bits"),
        (lambda x, y: x[y], 2, "out of range"),
        (lambda x, y: x[y], -3, "out of range"),
        (lambda x, y: x[2:].max() + y, 0, "no max|identity|[Ee]mpty|zero"),
    ],
)
def test_undefined_operations_fail_on_every_backend(backend, function, y, message):
    with pytest.raises(fd.errors.ExecutionError, match=message):
        fd.array_computation(function, "int32[?]", "int32")([4, 5], y)


def test_the_least_integer_divided_by_minus_one_wraps(backend):
    divide = fd.array_computation(lambda x, y: (x // y, x % y), "int32", "int32")
    assert divide(-(2**31), -1) == (-(2**31), 0)


def test_a_failure_names_the_client_even_in_lockstep():
    halve = fd.federated_computation(
        lambda x: fd.federated_map(lambda n: 100 // n, x), "{int32}@CLIENTS"
    )
    with (
        fd.local(),
        pytest.raises(InvalidValueError, match=r"client 37, worker local: .*divided by zero"),
    ):
        halve([n - 37 for n in range(100)])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x[0] > 0 else -x, "xp.where in place of `if`"),
        (lambda x: np.asarray(x), "in place of NumPy's"),
        (lambda x: x / len(x), "no fixed length"),
        (lambda x: x + x.astype("int32"), "Cast one of them with xp.astype"),
        (lambda x: x.__array_namespace__().zeros(x.shape), "xp.zeros_like"),
        (lambda x: x[:, 0], "too many indices"),
        (lambda x: x & x, "bitwise_and cannot take float32"),
    ],
)
def test_what_cannot_be_traced_is_refused_with_the_line_and_a_fix(function, message):
    with pytest.raises(TypeCheckError, match=message) as raised:
        fd.array_computation(function, "float32[?]")
    assert "test_standard.py" in str(raised.value)


def test_constants_take_the_dtype_of_the_array():
    scaled = fd.array_computation(lambda x: np.float64(2) * x + np.ones(2) + [1, 2], "float32[2]")
    assert str(scaled.type_signature.result) == "float32[2]"
    assert scaled([1, 2]).tolist() == [4, 7]


def test_no_optimizer_reasons_nan_away(backend):
    def tests(x):
        return ~(x < 1), ~(x >= 1), x * 0, x * x.__array_namespace__().zeros(3, dtype=x.dtype)

    x = np.float32([np.nan, np.inf, 0])
    found = fd.array_computation(tests, "float32[3]")(x)
    np.testing.assert_array_equal(found, [[1, 1, 0], [1, 0, 1], *[[np.nan, np.nan, 0]] * 2])
