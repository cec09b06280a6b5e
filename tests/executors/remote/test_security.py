"""TLS, certificates, and workers that dial."""

import json
import shutil

import psutil
import pytest

import fedra as fd
from fedra.errors import RefusedError, WorkerError
from fedra.executors.remote import greeting
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials
from fedra.runtime import background
from tests.support.computations import total, total_of_rows
from tests.support.workers import free_address, run_command, wait_until

AGES = fd.held("patients").select("age").filter("age", "<", 100)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    for authority in ("ours", "theirs"):
        assert (
            run_command(
                "certs", folder / authority, "--driver=hub", "--worker=east", "--worker=west"
            ).exit_code
            == 0
        )
    ours = folder / "ours"
    (ours / "nobody").mkdir()
    shutil.copy(ours / "hub/ca.crt", ours / "nobody")
    # A stranger who trusts our authority, with a certificate from another.
    for name, original in (("stranger", "hub"), ("impostor", "west")):
        shutil.copytree(folder / "theirs" / original, ours / name)
        shutil.copy(ours / "hub/ca.crt", ours / name)
    shutil.copytree(folder / "theirs/hub", ours / "foreign")
    return ours


@pytest.fixture(scope="module")
def east(start_site, keys):
    with start_site(
        "east", "--credentials", keys / "east", "--audit-log", keys / "audit"
    ) as worker:
        yield worker


def dial(address, role, folder, holder, **hello):
    """Opens a session with credentials of any role, and gives the other end's hello."""

    async def run():
        credentials = Credentials.read(folder, holder, must_identify=False)
        async with greeting.dial(
            Address.parse(address), role, greeting.hello(**hello), credentials, 10
        ) as (_, answer):
            return answer

    return background.wait(run())


async def test_mutual_tls_names_both_ends(east, keys):
    async with fd.connect(east.address, credentials=keys / "hub") as runtime:
        result = await runtime.run(total_of_rows, AGES)
    assert (result.value, list(result.report.workers)) == (181, ["east"])
    entries = map(json.loads, (keys / "audit").read_text().splitlines())
    assert {entry["driver"] for entry in entries if entry["event"] == "released"} == {"hub"}


@pytest.mark.parametrize(
    ("folder", "complaint"),
    [
        (None, "needs credentials"),
        ("nobody", "did not accept"),
        ("stranger", "did not accept"),
        ("foreign", "not one that .*ca.crt vouches for"),
    ],
)
def test_a_missing_or_foreign_certificate_is_refused(east, keys, folder, complaint):
    with (
        fd.connect(east.address, credentials=folder and keys / folder, timeout=3),
        pytest.raises((RefusedError, WorkerError), match=complaint),
    ):
        total([1])
    credentials = ["--credentials", keys / folder] if folder else []
    assert run_command("status", east.address, *credentials).exit_code == 1
    with fd.connect(east.address, credentials=keys / "hub"):
        assert total([1, 2]) == 3


def test_a_workers_certificate_cannot_act_as_a_drivers(east, keys):
    with pytest.raises(ValueError, match="not a driver's certificate"):
        fd.connect(east.address, credentials=keys / "west")
    with pytest.raises(RefusedError, match="not a driver's"):
        dial(east.address, "worker", keys / "west", "worker", name="hub")
    with pytest.raises(RefusedError, match="not a driver's"):
        dial(east.address, "driver", keys / "west", "worker")


def test_a_driver_that_listens_admits_only_its_own_workers_under_their_own_names(keys):
    with fd.listen("127.0.0.1:0", credentials=keys / "hub", workers=["east"]) as runtime:
        assert dial(runtime.address, "driver", keys / "east", "worker").name == "hub"
        for folder, holder, complaint in [
            ("west", "worker", "does not expect a worker named west"),
            ("impostor", "worker", "did not accept"),
            ("nobody", "worker", "did not accept"),
            ("hub", "driver", "not a worker's"),
        ]:
            with pytest.raises(RefusedError, match=complaint):
                dial(runtime.address, "driver", keys / folder, holder, name="east")


def test_tls_alone_admits_a_driver_without_a_certificate(start_site, keys):
    with (
        start_site("west", "--credentials", keys / "west", "--any-driver") as west,
        fd.connect(west.address, credentials=keys / "nobody"),
    ):
        assert total_of_rows(AGES) == 160


def test_credentials_for_a_worker_without_tls_are_a_clear_error(addresses, keys):
    with (
        fd.connect(addresses[0], credentials=keys / "hub", timeout=3),
        pytest.raises(WorkerError, match="did not answer with TLS"),
    ):
        total([1])


async def test_workers_dial_before_the_driver_listens_and_again_for_the_next(start_site):
    address = free_address()
    with (
        start_site("west", "--connect", address) as west,
        start_site("east", "--connect", address) as east,
    ):
        for worker in (west.ready(), east.ready()):
            assert psutil.CONN_LISTEN not in {
                c.status for c in psutil.Process(worker.pid).net_connections()
            }
        for options in ({}, {"workers": ["east", "west"]}):
            async with fd.listen(address, **options) as runtime:
                result = await runtime.run(total_of_rows, AGES)
                assert (result.value, list(result.report.workers)) == (341, ["east", "west"])
        async with fd.listen(address, min_workers=2) as runtime:
            assert total_of_rows(AGES) == 341
            west.kill()
            result = await runtime.with_options(min_workers=1).run(total_of_rows, AGES)
            assert (result.value, list(result.report.left_out)) == (181, ["west"])
            with start_site("east", "--connect", address) as twin:
                west.start()
                wait_until(lambda: "connected already" in twin.log)
            assert total_of_rows(AGES) == 341


def test_a_driver_that_nobody_dials_says_how_to():
    with (
        fd.listen("127.0.0.1:0", timeout=0.5) as runtime,
        pytest.raises(WorkerError, match=f"--connect {runtime.address}"),
    ):
        total([1])
