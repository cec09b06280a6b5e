"""Today's worker is sent the very frames that the release's driver sent, and answers alike."""

import queue

import pytest

from tests.release import sites, wire
from tests.release.stored import DATA, assert_alike
from tests.support.workers import Worker

SESSION = DATA / "session"


@pytest.fixture(scope="module")
def worker():
    with Worker("--name=west", *sites.serving(DATA / "sites" / "files", "west")) as started:
        yield started


def meaning_of(reply, buffers):
    """A reply without what may change: timings, the choice of backend, and an error's words."""
    client = reply.error.WhichOneof("client")
    return {
        "outcome": reply.WhichOneof("outcome"),
        "error": reply.error.kind,
        "client at fault": getattr(reply.error, client) if client else "",
        "type": reply.value.type.SerializeToString().hex(),
        "arrays": wire.arrays_of(reply.value, buffers),
    }


def test_each_reply_is_the_one_that_the_releases_driver_got(worker):
    (hello, _), *turns = wire.read_turns(SESSION / "frames.zip")
    outbox = queue.SimpleQueue()
    with wire.channel_to(worker.address) as channel:
        inbox = wire.open_session(channel, iter(outbox.get, None))
        try:
            outbox.put(*hello)
            answer, _ = next(wire.messages_in(inbox, "Hello"))
            assert (answer.refusal, answer.protocol, answer.name) == ("", 1, "west")
            assert answer.instance
            assert answer.max_message_bytes
            assert answer.cache_bytes

            replies = wire.messages_in(inbox, "Reply")
            for sent, recorded in turns:
                for frame in sent:
                    outbox.put(frame)
                expected = {
                    reply.id: meaning_of(reply, buffers)
                    for reply, buffers in wire.messages_in(recorded, "Reply")
                }
                while expected:
                    reply, buffers = next(replies)
                    where = f"reply {reply.id} {reply.error.message}{reply.farewell.message}"
                    assert reply.id in expected, where
                    assert_alike(meaning_of(reply, buffers), expected.pop(reply.id), where)
        finally:
            outbox.put(None)


def test_the_status_says_what_the_releases_did(worker):
    status = wire.parse("WorkerStatus", wire.status_at(worker.address))
    status.DiscardUnknownFields()
    old = wire.parse("WorkerStatus", (SESSION / "status.pb").read_bytes())
    assert (status.name, status.protocol, status.min_rows) == (old.name, old.protocol, old.min_rows)
    assert list(status.datasets) == list(old.datasets)
    assert set(status.releases) >= set(old.releases)
