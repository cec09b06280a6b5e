"""A worker's state file, over the weeks and the releases that no test can wait for."""

import contextlib
import shutil
import sqlite3
import time
from pathlib import Path

import numpy as np
import pytest

from fedra.data.state.contents import Recall, Remember
from fedra.data.state.versions import Pin
from fedra.errors import DataError, FormatError, RefusedError
from fedra.types import CLIENTS, FederatedType
from fedra.values.clients import Clients
from fedra.values.conversion import to_value
from fedra.values.value import Value
from fedra.worker import state_schema, state_store
from fedra.worker.state_store import FILE_NAME, StateStore
from tests.support.workers import run_command

DAY = 24 * 3600


def cohort_of(values):
    member = to_value(next(iter(values.values()))).type_signature
    type_ = FederatedType(member, CLIENTS)
    ids = np.array([str(id_).encode() for id_ in values], object)
    return Value(type_, [Clients(ids, to_value(list(values.values()), type_).parts[0].records)])


def write(store, parent, token, values, forget=()):
    cohort = cohort_of(values)
    type_ = cohort.type_signature
    store.apply(Remember(type_, type_.member, parent, token, forget), cohort)


def read(store, token, ids, default=np.int32(0)):  # noqa: B008 - a number
    cohort = cohort_of(dict.fromkeys(ids, default))
    recall = Recall(cohort.type_signature, cohort.type_signature.member, token)
    argument = Value(recall.type_signature.parameter, [*cohort.parts, np.asarray(default)])
    return [atoms[0].item() for atoms in store.apply(recall, argument).parts[0].records]


def tokens(store):
    return {version.token for version in store.versions()}


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


@pytest.fixture
def wait(monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(state_store.time, "time", lambda: now[0])
    return lambda days: now.__setitem__(0, now[0] + days * DAY)


@pytest.fixture
def released(tmp_path):
    """A folder that the first release wrote. Its ids turned to text after the version `first`."""
    return shutil.copytree(Path(__file__).parent / "state-format-1", tmp_path / "state")


def test_a_folder_of_the_first_release_is_upgraded_whole(released):
    assert b"confidential" in on_disk(released)  # In a version that it had dropped.
    for _ in range(2):
        with contextlib.closing(StateStore(released)) as store:
            found = [
                read(store, token, [1, 2, 3, "new"], np.int64(0))
                for token in ("first", "second", "third", "empty")
            ]
            assert [version.files for version in store.versions()] == [1] * 4
        assert found == [[10, 20, 30, 0], [11, 20, 30, 41], [11, 22, 30, 41], [0] * 4]
    assert b"confidential" not in on_disk(released)


def test_an_upgrade_that_is_interrupted_changes_nothing(released, monkeypatch):
    before = on_disk(released)
    monkeypatch.setattr(state_schema, "key_of", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        StateStore(released)
    assert on_disk(released) == before


def test_an_operator_does_not_upgrade_a_folder_under_an_old_worker(released):
    assert "Start this Fedra's worker on it once" in run_command("state", "list", released).output


def test_a_folder_of_a_later_release_is_refused(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(FormatError, match="Upgrade Fedra"):
        StateStore(tmp_path)


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_a_dropped_value_is_gone_from_the_folder(tmp_path, repeats):
    with contextlib.closing(StateStore(tmp_path)) as store:
        write(store, None, "a", {1: "confidential" * repeats, 2: "lasting"})
        write(store, "a", "b", {1: "replaced"})
        assert b"confidential" in on_disk(tmp_path)
        write(store, "b", "c", {3: "other"}, forget=("a",))
        assert b"confidential" not in on_disk(tmp_path)
        assert b"lasting" in on_disk(tmp_path)


def test_a_week_unused_ends_a_version_but_a_week_of_downtime_does_not(tmp_path, wait):
    with contextlib.closing(StateStore(tmp_path)) as store:
        write(store, None, "unsaved", {1: 1})
        write(store, None, "saved", {1: 2})
        store.apply(Pin("saved", "file", True), None)
    wait(days=30)
    with contextlib.closing(StateStore(tmp_path)) as store:
        wait(days=6)
        write(store, None, "a", {1: 3})
        assert tokens(store) == {"unsaved", "saved", "a"}
        wait(days=2)
        write(store, None, "b", {1: 4})
        assert tokens(store) == {"saved", "a", "b"}
        with pytest.raises(DataError, match="no longer has"):
            read(store, "unsaved", [1])


def test_a_forgotten_version_with_two_successors_goes_within_a_week(wait):
    store = StateStore()
    write(store, None, "fork", {1: 1, 2: 2})
    write(store, "fork", "left", {1: 10})
    write(store, "fork", "right", {2: 20})
    for days, is_kept in ((4, True), (4, False)):
        wait(days)
        assert (read(store, "left", [1, 2]), read(store, "right", [1, 2])) == ([10, 2], [1, 20])
        write(store, None, str(is_kept), {1: 0}, forget=("fork",))
        assert ("fork" in tokens(store)) == is_kept
    assert (read(store, "left", [1, 2]), read(store, "right", [1, 2])) == ([10, 2], [1, 20])


def test_a_full_store_refuses_and_recovers_when_versions_are_forgotten(tmp_path):
    large = {1: np.zeros(150_000, np.float32)}
    with contextlib.closing(StateStore(tmp_path, max_bytes=10**6)) as store:
        write(store, None, "a", large)
        with pytest.raises(RefusedError, match="--max-state-size"):
            write(store, None, "b", large)
        write(store, None, "b", large, forget=("a",))
        assert tokens(store) == {"b"}
