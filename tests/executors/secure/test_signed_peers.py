"""A worker with --require-signed-peers, against drivers that lie about who else is in a sum."""

import functools
import json

import attrs
import numpy as np
import pytest

import fedra as fd
from fedra.data.site_functions.secure_steps import Advertise, Share
from fedra.errors import RefusedError
from fedra.executors.federating import secure_sums
from fedra.executors.federating.fleet import Member
from fedra.executors.federating.secure_sums import Coordinator
from fedra.executors.federating.worker_proxy import on_each
from fedra.executors.remote.credential_files import CredentialFiles
from fedra.executors.remote.credentials import Credentials
from fedra.executors.remote.signatures import CertifiedNotary
from fedra.executors.secure.participant import Participant
from fedra.serialization import worker_pb2 as pb
from fedra.serialization.site_functions import decode_site_function
from tests.support.certificates import RereadingWorker, certs, issue_expired, new_keys, sent_away
from tests.support.workers import Worker, run_command

total = fd.federated_computation(lambda x: fd.federated_secure_sum(x, 100), "{int32}@CLIENTS")


class Fooled(Exception):
    """The first worker has sent its vector, under masks that the driver can take off."""


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return new_keys(tmp_path_factory.mktemp("signed") / "keys")


@pytest.fixture(scope="module")
def workers(keys):
    """Only east requires signatures."""
    strict = ["--require-signed-peers", "--audit-log", keys / "audit"]
    with (
        RereadingWorker("--credentials", keys / "east", *strict) as east,
        Worker("--credentials", keys / "west") as west,
    ):
        yield east, west


@pytest.fixture
def runtime(workers, keys):
    with fd.connect([worker.address for worker in workers], credentials=keys / "hub") as connected:
        yield connected


def notary_of(folder, role="worker"):
    """It signs with whatever is in a folder, even if that has expired."""
    files = CredentialFiles.read(folder, role, must_identify=True)
    return CertifiedNotary(Credentials(folder, role, files), is_required=False)


class Lying(Coordinator):
    """A driver that wants the first worker's vector, and plays the second worker itself."""

    def __init__(self, workers, lanes, *, peer):
        super().__init__(workers, lanes)
        self.victim, self.peer = workers[0], peer

    async def _advertise(self, worker):
        if worker is self.victim:
            return await super()._advertise(worker)
        return self.peer.public_keys, 2

    async def _ask(self, worker, step, *arguments):
        if worker is self.victim:
            return await super()._ask(worker, step, *arguments)
        return self.peer.take(step, [argument.parts[0] for argument in arguments])

    async def collect(self, work):
        await on_each([self.victim], work)
        raise Fooled


@pytest.fixture
def invent(monkeypatch):
    def install(peer):
        monkeypatch.setattr(secure_sums, "Coordinator", functools.partial(Lying, peer=peer))

    return install


def test_an_honest_sum_takes_no_more_round_trips(runtime):
    with runtime.reports() as reports:
        assert total([12, 7, 30]) == 49
    assert [worker.round_trips for worker in reports[0].workers.values()] == [4, 4]


def test_a_worker_that_does_not_require_signatures_is_fooled(workers, keys, invent):
    invent(Participant(2, notary_of(keys / "hub", "driver")))
    with (
        fd.connect([worker.address for worker in workers[::-1]], credentials=keys / "hub"),
        pytest.raises(Fooled),
    ):
        total([1, 2])


class Blank:
    is_required = False

    def sign(self, statement):
        return b""


class Borrowed:
    """It signs with the driver's key, and shows the certificate of the worker west."""

    is_required = False

    def __init__(self, keys):
        self._keys = keys

    def sign(self, statement):
        proof, _, _ = notary_of(self._keys / "hub", "driver").sign(statement).partition(b"\n")
        return proof + b"\n" + (self._keys / "west/tls.crt").read_bytes()


def second_certificate_of_east(keys):
    certs(keys.parent, "--request", "--worker=east")
    certs(keys, "--sign", keys.parent / "east/east.csr", "--worker=east")
    certs(keys.parent, "--install", keys / "east.pem")
    return notary_of(keys.parent / "east")


@pytest.mark.parametrize(
    ("notary", "complaint"),
    [
        (lambda keys: Blank(), "not signed with a certificate"),
        (Borrowed, "signature of the worker west is not for this sum"),
        (lambda keys: notary_of(keys / "hub", "driver"), "not a worker's"),
        (lambda keys: notary_of(new_keys(keys / "own") / "west"), "not one that the authority"),
        (lambda keys: notary_of(issue_expired(keys, "south", "worker")), "south expired on"),
        (second_certificate_of_east, "east is in this sum twice"),
    ],
    ids=["unsigned", "borrowed", "driver's", "foreign", "expired", "same name"],
)
def test_a_driver_cannot_invent_a_peer(notary, complaint, runtime, keys, invent):
    invent(Participant(2, notary(keys)))
    with pytest.raises(RefusedError, match=f"worker east: .*require-signed-peers.*{complaint}"):
        total([1, 2])
    refusals = [line for line in (keys / "audit").read_text().splitlines() if "refused" in line]
    assert complaint in json.loads(refusals[-1])["reason"]


def test_a_stolen_key_stops_counting_once_it_is_revoked(runtime, workers, keys, invent):
    certs(keys, "--worker=north")
    stolen = notary_of(sent_away(keys / "north"))
    invent(Participant(2, stolen))
    with pytest.raises(Fooled):
        total([1, 2])
    certs(keys, "--revoke=north")
    assert workers[0].reread() == "done"
    invent(Participant(2, stolen))
    with pytest.raises(RefusedError, match="worker north has been revoked"):
        total([1, 2])


def test_a_driver_cannot_replay_a_peer_from_an_earlier_sum(runtime, invent, monkeypatch):
    earlier, agree = [], Coordinator.agree
    with monkeypatch.context() as patch:
        patch.setattr(Coordinator, "agree", lambda self: earlier.append(self) or agree(self))
        assert total([1, 2]) == 3

    class Replayed:
        public_keys = earlier[0]._roster.keys[1]

        def take(self, step, parts):
            envelopes = np.stack([each[1] for each in earlier[0]._envelopes.values()])
            return envelopes, np.array(earlier[0]._signatures[0][1], object)

    invent(Replayed())
    with pytest.raises(RefusedError, match="signature of the worker west is not for this sum"):
        total([1, 2])


def test_a_driver_cannot_use_one_worker_twice(runtime, monkeypatch):
    class Doubling(Coordinator):
        """It makes a sum of two workers look like one of three."""

        def __init__(self, workers, lanes):
            super().__init__([*workers, attrs.evolve(workers[1])], lanes)

        async def collect(self, work):
            await on_each(self._workers[:1], work)
            raise Fooled

    monkeypatch.setattr(secure_sums, "Coordinator", Doubling)
    with pytest.raises(RefusedError, match="west is in this sum twice"):
        total([1, 2])


@pytest.mark.parametrize(
    ("known_as", "complaint"),
    [
        ({"needs_signed_peers": False}, "Upgrade Fedra at the driver"),
        ({"revision": 1}, "Upgrade Fedra at east, west"),
    ],
)
def test_whoever_cannot_sign_is_told_to_upgrade(known_as, complaint, runtime, monkeypatch):
    proxy = Member.proxy
    monkeypatch.setattr(Member, "proxy", lambda *given: attrs.evolve(proxy(*given), **known_as))
    with pytest.raises(RefusedError, match=complaint):
        total([1, 2])


def test_signing_needs_credentials():
    assert "needs --credentials" in run_command("worker", "--require-signed-peers").output
    members = [Participant(2), Participant(2)]
    roster = np.stack([member.public_keys for member in members])
    with pytest.raises(RefusedError, match="Give it --credentials"):
        members[0].take(Share(is_signed=True), [roster, 2])


def test_a_driver_cannot_supply_the_notary():
    sent = pb.Operation.View(kind="advertise", json='{"fewest": 2, "notary": {}}')
    assert decode_site_function(sent) == Advertise(2, None)
