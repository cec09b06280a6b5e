"""Credentials that the release issued still work, and its authority can issue more."""

import pytest

import fedra as fd
from tests.release import sites
from tests.release.stored import copy_of, program_files
from tests.support.workers import Worker, free_address, run_command

PROGRAM = program_files()["secure_and_plain_sums/program.fedra"]


@pytest.fixture
def keys(tmp_path):
    return copy_of("certificates", tmp_path)


def assert_sums_are_right():
    sums = fd.loads(PROGRAM)([12, 7, 30], [[1, 15], [0, 2], [3, 3]])
    assert (sums["cases"], sums["clients"], list(sums["flags"])) == (49, 3, [4, 20])


def test_workers_that_listen_admit_an_old_driver_and_a_new_one(keys, tmp_path):
    approved = tmp_path / "program.fedra"
    approved.write_bytes(PROGRAM)
    assert run_command("certs", keys, "--driver", "newcomer").exit_code == 0
    with (
        Worker("--credentials", keys / "east", "--approve", approved) as east,
        Worker("--credentials", keys / "west", "--approve", approved) as west,
    ):
        for driver in ("hub", "newcomer"):
            with fd.connect([east.address, west.address], credentials=keys / driver):
                assert_sums_are_right()


def test_workers_that_dial_are_known_by_the_names_in_their_certificates(keys):
    address = free_address()
    with (
        fd.listen(address, credentials=keys / "hub", workers=sites.SITES, timeout=120),
        Worker("--connect", address, "--credentials", keys / "east"),
        Worker("--connect", address, "--credentials", keys / "west"),
    ):
        assert_sums_are_right()
