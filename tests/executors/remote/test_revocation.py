"""Certificates are revoked, renewed and run out, while drivers and workers keep running."""

import asyncio
import json
import shutil

import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

import fedra as fd
from fedra.cli.worker.endpoint import Endpoint
from fedra.errors import RefusedError, WorkerError
from fedra.executors.remote import credentials, transport
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.credentials import Credentials, LapsedError, Party
from fedra.runtime import certificates
from tests.support.certificates import (
    RereadingWorker,
    certs,
    issue_expired,
    new_keys,
    sent_away,
    serial_in,
    total,
)
from tests.support.workers import Relay, Worker, connect_to, free_address, run_command, wait_until


@pytest.fixture
def keys(tmp_path):
    return new_keys(tmp_path / "keys")


@pytest.fixture(params=["connect", "listen"])
def meeting(request, keys):
    """Starts workers and drivers that find each other, with one end or the other dialling."""

    class Meeting:
        address, audit = free_address(), keys / "audit.jsonl"

        def worker(self, folder):
            way = ["--connect", self.address] if request.param == "listen" else []
            started = RereadingWorker(*way, "--credentials", folder, "--audit-log", self.audit)
            self.address = self.address if way else started.address
            return started.ready()

        def driver(self, folder):
            if request.param == "listen":
                return fd.listen(self.address, credentials=folder, workers=["east"])
            return fd.connect(self.address, credentials=folder)

        def events(self):
            return [json.loads(line) for line in self.audit.read_text().splitlines()]

    return Meeting()


def endpoint_with(folder):
    endpoint = Endpoint(None, None, None, folder, any_driver=False, insecure=False, timeout=30)
    endpoint.worker_name()
    return endpoint


def test_a_worker_drops_a_revoked_driver_and_admits_its_renewed_certificate(meeting, keys):
    old = sent_away(keys / "hub")
    with meeting.worker(keys / "east") as east:
        with meeting.driver(old) as runtime:
            assert total([1, 2]) == 3
            certs(keys, "--renew", "--driver=hub")
            certs(keys, "--revoke-replaced=hub")
            assert total([1, 3]) == 4
            assert east.reread() == "done"
            wait_until(lambda: "refused" in meeting.audit.read_text())
            closed, refused = [e for e in meeting.events() if e["event"] in ("closed", "refused")][
                :2
            ]
            assert (closed["event"], refused["driver"]) == ("closed", "hub")
            assert f"(serial {serial_in(old)}) has been revoked" in refused["reason"]
            with runtime.with_options(timeout=0.5), pytest.raises((RefusedError, WorkerError)):
                total([1, 4])
        with meeting.driver(keys / "hub"):
            assert total([1, 5]) == 6
    assert [event["event"] for event in meeting.events()].count("opened") == 2


def test_a_driver_drops_a_revoked_worker_and_admits_its_renewed_certificate(
    meeting, keys, monkeypatch
):
    monkeypatch.setattr(credentials, "_UPKEEP_SECONDS", 0.05)
    site = sent_away(keys / "east")
    with meeting.worker(site) as east, meeting.driver(keys / "hub") as runtime:
        assert total([1, 2]) == 3
        certs(keys, "--revoke=east")
        wait_until(lambda: "closed" in meeting.audit.read_text())
        with (
            runtime.with_options(timeout=0.5),
            pytest.raises((RefusedError, WorkerError), match=r"worker east .* has been revoked"),
        ):
            total([1, 3])
        certs(keys, "--renew", "--worker=east")
        shutil.copytree(keys / "east", site, dirs_exist_ok=True)
        assert east.reread() == "done"
        assert total([1, 4]) == 5
    assert [event["event"] for event in meeting.events()].count("opened") == 2


def test_status_is_neither_given_to_a_revoked_driver_nor_taken_from_a_revoked_worker(keys):
    old = sent_away(keys / "hub")
    certs(keys, "--renew", "--driver=hub")
    certs(keys, "--revoke-replaced=hub")
    with Worker("--credentials", keys / "east") as east:

        def status(folder):
            return run_command("status", east.address, "--credentials", folder)

        assert status(keys / "hub").exit_code == 0
        assert f"driver hub (serial {serial_in(old)}) has been revoked" in status(old).output
        certs(keys, "--revoke=east")
        assert "Error: The certificate of the worker east" in status(keys / "hub").output


async def test_a_revoked_worker_cannot_step_in_once_its_successor_has_been_checked(keys):
    old = sent_away(keys / "east")
    certs(keys, "--renew", "--worker=east")
    certs(keys, "--revoke-replaced=east")
    with Worker("--credentials", keys / "east") as new, Worker("--credentials", old) as revoked:
        targets = iter([new.address])

        class Switch(Relay):
            def _connect(self, near):
                return connect_to(next(targets, revoked.address))

        with Switch(None) as switch:
            arguments = ["status", switch.address, "--credentials", keys / "hub"]
            result = await asyncio.to_thread(run_command, *arguments)
    assert result.exit_code == 1
    assert "CERTIFICATE_VERIFY_FAILED" in result.output


async def test_a_call_goes_on_while_a_worker_changes_its_certificate(keys):
    greatest = fd.federated_computation(fd.federated_max, "{int32[20000]}@CLIENTS")
    vector = np.arange(20_000, dtype=np.int32)
    with RereadingWorker("--credentials", keys / "east") as east, Relay(east.address, 2e5) as relay:
        async with fd.connect(relay.address, credentials=keys / "hub") as runtime:
            call = asyncio.create_task(runtime.run(greatest, [vector]))
            await asyncio.to_thread(wait_until, lambda: "has opened" in east.log)
            certs(keys, "--renew", "--worker=east")
            assert east.reread() == "done"
            result = await call
        np.testing.assert_array_equal(result.value, vector)
        assert east.log.count("has opened") == result.report.attempts == 1
        hub, address = Credentials.read(keys / "hub", "driver"), Address.parse(east.address)
        assert (await transport.probe(address, "worker", hub, None)).certificate.serial == (
            serial_in(keys / "east")
        )


def test_half_written_files_leave_a_workers_credentials_in_force(meeting, keys):
    with meeting.worker(keys / "east") as east:
        for path in (keys / "east").iterdir():
            path.write_bytes(path.read_bytes()[:100])
        assert "is damaged" in east.reread()
        with meeting.driver(keys / "hub"):
            assert total([1, 2]) == 3


def halve(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def copy_own(source, target):
    for name in ("tls.crt", "tls.key"):
        shutil.copy(source / name, target)


def forge_list(keys, east):
    """It has the authority's name, and another's signature."""
    genuine = x509.load_pem_x509_crl((east / "ca.crl").read_bytes())
    builder = x509.CertificateRevocationListBuilder().issuer_name(genuine.issuer)
    builder = builder.last_update(genuine.last_update_utc).next_update(genuine.next_update_utc)
    forged = builder.sign(certificates.new_key(), hashes.SHA256())
    (east / "ca.crl").write_bytes(forged.public_bytes(serialization.Encoding.DER))


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda keys, east: halve(east / "tls.crt"), "tls.crt is damaged"),
        (lambda keys, east: halve(east / "ca.crt"), "ca.crt is damaged"),
        (lambda keys, east: halve(east / "ca.crl"), "ca.crl is damaged"),
        (lambda keys, east: halve(east / "tls.key"), "damaged"),
        (lambda keys, east: (east / "ca.crl").write_bytes(b""), "ca.crl is damaged"),
        (lambda keys, east: (east / "tls.key").unlink(), "There is no"),
        (lambda keys, east: (east / "ca.crl").unlink(), "is gone"),
        (lambda keys, east: shutil.copy(keys / "first.crl", east / "ca.crl"), "older than"),
        (forge_list, "did not sign"),
        (lambda keys, east: shutil.copy(keys / "west/tls.key", east), "do not belong together"),
        (lambda keys, east: copy_own(keys / "west", east), "now for west, but this worker is east"),
        (lambda keys, east: copy_own(keys / "hub", east), "not a worker's certificate"),
        (lambda keys, east: copy_own(new_keys(keys / "x") / "east", east), "not from the auth"),
        (lambda keys, east: issue_expired(keys, "east", "worker"), "expired on"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_is_not_put_in_force(damage, complaint, keys):
    certs(keys, "--revoke=hub")
    shutil.copy(keys / "authority/ca.crl", keys / "first.crl")
    certs(keys, "--revoke=west")
    endpoint = endpoint_with(keys / "east")
    damage(keys, keys / "east")
    with pytest.raises(ValueError, match=complaint):
        endpoint.reread()


def test_there_is_nothing_to_reread_without_credentials():
    assert endpoint_with(None).reread()() is None


def test_a_list_from_another_authority_is_an_error_at_the_start(keys, tmp_path):
    certs(new_keys(tmp_path / "theirs"), "--revoke=west")
    for name in ("hub", "east"):
        shutil.copy(tmp_path / "theirs/authority/ca.crl", keys / name)
    with pytest.raises(ValueError, match=r"ca\.crl .* did not sign"):
        fd.connect("127.0.0.1:1", credentials=keys / "hub")
    with pytest.raises(ValueError, match=r"ca\.crl .* did not sign"):
        endpoint_with(keys / "east")


def test_a_connection_from_before_a_change_of_authority_opens_no_more_sessions(keys, tmp_path):
    east = Credentials.read(keys / "east", "worker")
    hub = Party.holding(certificates.certificates_in(keys / "hub/tls.crt")[0], "driver")
    shutil.copytree(new_keys(tmp_path / "new") / "east", keys / "east", dirs_exist_ok=True)
    put_in_force = east.reread()
    east.admit(hub)
    put_in_force()
    with pytest.raises(LapsedError, match="no longer trusted"):
        east.admit(hub)


def test_both_ends_warn_of_both_certificates_and_a_worker_does_so_again(meeting, keys, caplog):
    Credentials.read(keys / "hub", "driver")
    assert not caplog.records
    certs(keys, "--renew", "--driver=hub", "--worker=east", "--days=20")
    with meeting.worker(keys / "east") as east:
        wait_until(lambda: east.log.count("This worker's own certificate") > 1)
        with meeting.driver(keys / "hub"):
            assert total([1, 2]) == 3
            wait_until(lambda: east.log.count("certificate of the driver hub expires on") > 1)
    expiry = certificates.certificates_in(keys / "east/tls.crt")[0].expires
    assert caplog.text.count(f"certificate of the worker east expires on {expiry:%Y-%m-%d}") == 1
    assert caplog.text.count("This driver's own certificate") == 1


def test_the_authoritys_own_end_is_warned_of(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(certificates, "_AUTHORITY_DAYS", 20)
    Credentials.read(new_keys(tmp_path) / "hub", "driver")
    assert "The authority's certificate" in caplog.text
