"""Array code to try on every backend. The reference is the standard's own implementation."""

import numpy as np

random = np.random.default_rng(0)
FLOATS = np.float32(random.normal(size=(4, 3)))
OTHERS = np.float32(random.normal(size=(4, 3)))
SPECIAL = np.float32([0, -0.0, 1, -2.5, 0.5, 1.5, np.inf, -np.inf, np.nan, 1e30])
CUBE = random.normal(size=(2, 3, 4))
INTEGERS = np.int32([[7, -7, 0], [3, 3, -1], [2, 9, 4], [-8, 5, 3]])
DIVISORS = np.int32([[2, 2, 5], [-2, -1, 3], [1, -4, 4], [3, 6, -1]])
FLAGS = INTEGERS > 2
ROWS = np.int64([3, 0, -1, 1, 1])
COMPLEX = np.complex64(FLOATS + 1j * OTHERS)

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan
    log log10 log1p log2 negative positive reciprocal round sign signbit sinh sqrt square tanh
    trunc""".split()  # noqa: SIM905
BINARY = """add subtract multiply divide maximum minimum atan2 copysign hypot logaddexp equal
    not_equal less less_equal greater greater_equal""".split()  # noqa: SIM905
OF_INTEGERS = """add subtract multiply floor_divide remainder bitwise_and bitwise_or bitwise_xor
    maximum minimum less less_equal equal""".split()  # noqa: SIM905
REDUCTIONS = ["sum", "prod", "min", "max", "mean", "std", "var", "argmin", "argmax"]


def call(name, **options):
    return lambda xp, *operands: getattr(xp, name)(*operands, **options)


# By name, a function of the namespace and some arrays, and then those arrays.
CASES = {
    **{name: (call(name), SPECIAL) for name in UNARY},
    **{name: (call(name), FLOATS) for name in ("sin", "tan")},
    **{name: (call(name), SPECIAL[:, None], SPECIAL[2:]) for name in BINARY},
    **{f"{name} of integers": (call(name), INTEGERS, DIVISORS) for name in OF_INTEGERS},
    **{f"{name} of floats": (call(name), FLOATS, OTHERS) for name in ("floor_divide", "remainder")},
    **{
        name: (call(name), FLAGS, FLAGS[0]) for name in ("logical_and", "logical_or", "logical_xor")
    },
    **{name: (call(name), FLOATS) for name in REDUCTIONS},
    **{f"{name} along": (call(name, axis=0, keepdims=True), CUBE) for name in REDUCTIONS},
    **{f"{name} with NaN": (call(name), SPECIAL) for name in ("min", "max", "argmin", "argmax")},
    **{name: (call(name, axis=1), INTEGERS) for name in ("all", "any", "count_nonzero")},
    **{
        f"{name} of complex": (call(name), COMPLEX)
        for name in ("abs", "real", "imag", "conj", "exp", "sqrt", "sum", "isfinite", "negative")
    },
    "operators": (lambda xp, x, y: (-x + 2) * y / (1.5 - abs(y)) ** 2 - 2**x, FLOATS, OTHERS),
    "bits": (lambda xp, x: ((~x << 2) >> 1 | 5) ^ (x & 3), INTEGERS),
    "integer powers": (lambda xp, x, y: x ** abs(y), INTEGERS, DIVISORS),
    "logical_not": (call("logical_not"), FLAGS),
    "promotion": (lambda xp, x, y: x + y[0, :, 0], FLOATS, CUBE),
    "integer promotion": (
        lambda xp, x: xp.astype(x, xp.int8) + xp.astype(x > 2, xp.uint8),
        INTEGERS,
    ),
    "truncation": (lambda xp, x: xp.astype(3 * x, xp.int16), FLOATS),
    "where": (lambda xp, x, flags: xp.where(flags, x, 0.5), FLOATS, FLAGS),
    "clip": (lambda xp, x: xp.clip(x, -0.5, 0.25) + xp.clip(x, max=0.0), FLOATS),
    "integer sum": (call("sum", axis=(0, 1)), INTEGERS),
    "correction": (call("var", axis=0, correction=1), FLOATS),
    "cumulative_sum": (call("cumulative_sum", axis=0, include_initial=True), INTEGERS),
    "cumulative_prod": (call("cumulative_prod", axis=1), FLOATS),
    "diff": (call("diff", axis=0, n=2), FLOATS),
    "sort": (call("sort", axis=0), INTEGERS),
    "sort down": (call("sort", descending=True), FLOATS),
    "argsort": (call("argsort", axis=0), INTEGERS),
    "argsort down": (call("argsort", axis=0, descending=True), INTEGERS),
    "searchsorted": (lambda xp, x: xp.searchsorted(xp.sort(x[:, 0]), x, side="right"), INTEGERS),
    "reshape": (lambda xp, x: xp.reshape(x, (-1, 2, 2)), CUBE),
    "reshape by shape": (lambda xp, x: xp.reshape(x, (x.shape[0], -1)), CUBE),
    "axes": (lambda xp, x: xp.squeeze(xp.moveaxis(xp.expand_dims(x, axis=1), 0, -1), axis=0), CUBE),
    "transposes": (lambda xp, x: xp.permute_dims(x, (2, 0, 1)).mT + x[0, ...].T[..., None], CUBE),
    "concat": (lambda xp, x, y: xp.concat([x, y[:2, :]]), FLOATS, OTHERS),
    "stack": (lambda xp, x: xp.stack(xp.unstack(x, axis=2)[::-1], axis=1), CUBE),
    "flip": (call("flip"), CUBE),
    "roll": (lambda xp, x: xp.roll(x, (1, -2), axis=(0, 2)), CUBE),
    "repeat": (lambda xp, x: xp.repeat(x, 2, axis=0), FLOATS),
    "tile": (lambda xp, x: xp.tile(x, (2, 1, 2)), FLOATS),
    "broadcasting": (lambda xp, x: xp.broadcast_to(x[0, :], (2, 3)), FLOATS),
    "broadcast_arrays": (lambda xp, x: xp.broadcast_arrays(x[:, :1], x[0, :])[1], FLOATS),
    "slices": (lambda xp, x: x[::-1, 1:, None, -1::-2], CUBE),
    "integer indices": (lambda xp, x: x[-1, ..., 2], CUBE),
    "take": (lambda xp, x, rows: xp.take(x, rows, axis=2), CUBE, ROWS),
    "take_along_axis": (
        lambda xp, x: xp.take_along_axis(x, xp.argsort(x, axis=0)[:2, :], axis=0),
        FLOATS,
    ),
    "array indices": (lambda xp, x, rows: x[rows, rows % 3], FLOATS, ROWS),
    "like": (lambda xp, x: xp.zeros_like(x) + xp.ones_like(x) * xp.full_like(x, 3), FLOATS),
    "creation": (
        lambda xp, x: (
            x[:3, :] * xp.eye(3, k=1, dtype=x.dtype)
            + xp.linspace(0, 1, 3, dtype=x.dtype)
            + xp.astype(xp.arange(1, 7, 2), x.dtype)
            + xp.full((3, 1), 2.0, dtype=x.dtype)
        ),
        FLOATS,
    ),
    "triangles": (lambda xp, x: xp.tril(x) + 2 * xp.triu(x, k=1), FLOATS),
    "meshgrid": (lambda xp, x: xp.meshgrid(x[:, 0], x[0, :])[0], FLOATS),
    "matmul": (lambda xp, x, y: x @ y.T @ x[:, 0] + x[0, :] @ y.T, FLOATS, OTHERS),
    "stacked matmul": (lambda xp, x: x @ x[0, ...].T, CUBE),
    "vecdot": (call("vecdot", axis=-2), FLOATS, OTHERS),
    "tensordot": (lambda xp, x: xp.tensordot(x, x[0, ...], axes=((1, 2), (0, 1))), CUBE),
}

# The shapes of their results depend on the values.
MASKED_CASES = {
    "mask": (lambda xp, x, flags: x[flags], FLOATS, FLAGS),
    "mask of rows": (lambda xp, x: x[x[:, 0] > 0], FLOATS),
    "nonzero": (lambda xp, x: xp.stack(xp.nonzero(x)), INTEGERS),
}
