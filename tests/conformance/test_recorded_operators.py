import pytest

import fedra as fd
from tests.support.comparing import assert_same
from tests.support.recorded import operator_call, read_type, rows

ROWS = list(enumerate(rows("intrinsics.jsonl"), 1))
RESULTS = [pytest.param(row, id=f"{n}-{row['op']}") for n, row in ROWS if "result" in row]
ERRORS = [pytest.param(row, id=f"{n}-{row['op']}") for n, row in ROWS if "type_error" in row]


@pytest.mark.parametrize("row", RESULTS)
def test_results_are_as_recorded(row, remote):
    computation, arguments, expected = operator_call(row)
    assert str(computation.type_signature) == row["signature"]
    engines = fd.backends.TensorFlow, fd.backends.NumPy
    fusing = [[engine(fuse=fuse), "tensorflow"] for engine in engines for fuse in (True, False)]
    runtimes = [fd.local(backends=backends) for backends in fusing]
    if "secure" not in row["op"] or row["num_clients"] >= 2:
        runtimes.append(remote)
    for runtime in runtimes:
        with runtime, runtime.with_options(num_clients=row["num_clients"]):
            assert_same(computation(*arguments), expected, tolerance=1e-6)


@pytest.mark.parametrize("row", ERRORS)
def test_type_errors_are_as_recorded(row):
    types = list(map(read_type, row["arg_types"]))
    is_placement = [isinstance(type_, fd.PlacementType) for type_ in types]

    def apply(*given):
        remaining = iter(given)
        return getattr(fd, row["op"])(
            *(fd.CLIENTS if is_it else next(remaining) for is_it in is_placement)
        )

    with pytest.raises(fd.errors.TypeCheckError):
        fd.federated_computation(apply, *(t for t in types if not isinstance(t, fd.PlacementType)))
