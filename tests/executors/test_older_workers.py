"""Today's driver says what to upgrade when a worker of the first release cannot serve it."""

import pytest

import fedra as fd
from fedra.errors import RefusedError
from tests.release.test_mixed_versions import release, worker  # noqa: F401 - it is a fixture

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def total_of_halves(decorator):
    halve = decorator(lambda n: n // 2, "int32")
    return fd.federated_computation(
        lambda numbers: fd.federated_sum(fd.federated_map(halve, numbers)), "{int32}@CLIENTS"
    )


def test_tables_work_as_they_did_or_name_the_worker_to_upgrade(release, tmp_path):  # noqa: F811
    (tmp_path / "rows.csv").write_text("visit,x\n12/31/2019,1\n1/15/2020,2\n")
    options = "--listen=127.0.0.1:0", "--name=east", f"--data=rows={tmp_path / 'rows.csv'}"
    rows, count = fd.held("rows"), fd.learning.analytics.count
    with worker(release, *options) as address, fd.connect(address):
        assert count(rows.filter("x", ">", 1))["rows"] == 1
        for call in (
            lambda: count(rows.filter("visit", ">=", "2020-01-01")),
            lambda: fd.stats.describe(rows, "x"),
            rows.schema,
        ):
            with pytest.raises(RefusedError, match="Upgrade Fedra at east"):
                call()


def test_a_site_that_approves_programs_is_named_for_an_upgrade(release, tmp_path):  # noqa: F811
    approved = total_of_halves(fd.tf_computation)
    fd.save(approved, tmp_path / "approved")
    options = "--listen=127.0.0.1:0", "--name=east", f"--approve={tmp_path / 'approved'}"
    with worker(release, *options) as address, fd.connect(address):
        with pytest.raises(RefusedError, match=r"To approve .* array code.*Upgrade Fedra at east"):
            total_of_halves(fd.array_computation)([5, 8])
        assert approved([5, 8]) == 6
        # An upgrade would not help a program that has no array code.
        with pytest.raises(RefusedError, match="not approved here"):
            fd.federated_computation(fd.federated_sum, "{int32}@CLIENTS")([5, 8])
