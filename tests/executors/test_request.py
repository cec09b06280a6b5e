import pytest

from fedra.errors import WorkerLostError
from fedra.executors import to_value
from fedra.executors.request import Key, note_keys


class Session:
    async def note(self, source):
        return source


async def test_a_new_session_never_finds_the_notes_of_one_that_is_gone():
    key, first = Key(to_value(1)), Session()
    await note_keys(key, first, first.note, takes_over=True)
    del first
    for later in [Session() for _ in range(100)]:
        with pytest.raises(WorkerLostError, match="are gone"):
            await note_keys(key, later, later.note, takes_over=True)
