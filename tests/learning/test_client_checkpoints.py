import gc
import shutil
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest

import fedra as fd
from fedra.errors import FormatError
from fedra.learning import client_checkpoints
from fedra.learning.client_checkpoints import ClientCheckpoints

_WEIGHTS = 2**16


@fd.federated_computation("{int64[?]}@CLIENTS", "{int64}@CLIENTS")
def count(_, visits):
    return visits + 1


@fd.federated_computation("{int64[?]}@CLIENTS", f"{{float32[{_WEIGHTS}]}}@CLIENTS")
def nudge(_, weights):
    return weights + 1


def visited(state, ids, step=count):
    return step(fd.ClientData({id_: [0] for id_ in ids}), state.updated_by())


def path_of(folder, round_):
    return folder / f"round-{round_:06d}.fedra"


def save(checkpoints, state, path):
    checkpoints.save(state, path)
    path.touch()


def remove(checkpoints, path):
    path.unlink()
    checkpoints.remove(path)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_each_checkpoint_keeps_its_own_values_while_others_come_and_go(tmp_path):
    state, expected = fd.ClientState(0), [[0] * 5]
    checkpoints = ClientCheckpoints(tmp_path)
    save(checkpoints, state, path_of(tmp_path, 0))
    for round_ in range(1, 9):
        if round_ == 5:
            checkpoints = ClientCheckpoints(tmp_path)
            state = checkpoints.load(path_of(tmp_path, 4))
        cohort = {round_ % 5, round_ % 3}
        state = visited(state, cohort)
        expected.append([visits + (id_ in cohort) for id_, visits in enumerate(expected[-1])])
        save(checkpoints, state, path_of(tmp_path, round_))
        if round_ >= 3:
            remove(checkpoints, path_of(tmp_path, round_ - 3))
        for kept in range(max(0, round_ - 2), round_ + 1):
            loaded = fd.load(tmp_path / f"round-{kept:06d}.clients.fedra")
            assert [loaded[id_] for id_ in range(5)] == expected[kept]


@pytest.mark.parametrize("other", [(0, [2]), (7, [1, 2])])
def test_an_unrelated_state_takes_nothing_from_the_one_before(tmp_path, other):
    (default, ids), checkpoints = other, ClientCheckpoints(tmp_path)
    save(checkpoints, visited(fd.ClientState(0), [1, 2]), path_of(tmp_path, 1))
    save(checkpoints, visited(fd.ClientState(default), ids), path_of(tmp_path, 2))
    loaded = checkpoints.load(path_of(tmp_path, 2))
    assert [loaded[id_] for id_ in (1, 2, 3)] == [default + (id_ in ids) for id_ in (1, 2, 3)]


def test_a_save_writes_what_the_cohort_changed_and_the_folder_stays_bounded(tmp_path):
    population, each = 60, 4 * _WEIGHTS
    state = visited(fd.ClientState(np.zeros(_WEIGHTS, np.float32)), range(population), nudge)
    save(ClientCheckpoints(tmp_path), state, path_of(tmp_path, 0))
    checkpoints = ClientCheckpoints(tmp_path)
    state = checkpoints.load(path_of(tmp_path, 0))
    for round_ in range(1, 12):
        state = visited(state, [round_], nudge)
        before = psutil.Process().io_counters().write_chars
        save(checkpoints, state, path_of(tmp_path, round_))
        remove(checkpoints, path_of(tmp_path, round_ - 1))
        assert psutil.Process().io_counters().write_chars - before < 6 * each
    assert size_of(tmp_path) < (population + 4) * each


def test_values_that_were_replaced_are_not_kept_in_memory(tmp_path):
    checkpoints, state = ClientCheckpoints(tmp_path), visited(fd.ClientState(0), [1])
    save(checkpoints, state, path_of(tmp_path, 1))
    replaced = weakref.ref(state._memory.local[1][0])
    state = visited(state, [1])
    gc.collect()
    assert replaced() is None


def test_what_a_crash_leaves_behind_is_cleared_away(tmp_path, monkeypatch):
    first = visited(fd.ClientState(np.zeros(_WEIGHTS, np.float32)), [1], nudge)
    save(ClientCheckpoints(tmp_path), first, path_of(tmp_path, 1))
    large = visited(first, range(10), nudge)
    ClientCheckpoints(tmp_path).save(large, path_of(tmp_path, 2))  # Its own file never comes.
    with monkeypatch.context() as patch:
        patch.setattr(client_checkpoints, "write_atomically", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ClientCheckpoints(tmp_path).save(large, path_of(tmp_path, 3))
    checkpoints = ClientCheckpoints(tmp_path)
    assert checkpoints.load(path_of(tmp_path, 1))[1][0] == 1
    save(checkpoints, large, path_of(tmp_path, 4))
    assert sorted(path.name[:12] for path in tmp_path.glob("*.clients.fedra")) == [
        "round-000001",
        "round-000004",
    ]
    assert size_of(tmp_path) < 14 * 4 * _WEIGHTS


@pytest.mark.parametrize("name", ["clients.sqlite", "round-000001.clients.fedra"])
@pytest.mark.parametrize("content", [None, b"", b"something else" * 100])
def test_damage_is_a_format_error(tmp_path, name, content):
    checkpoints = ClientCheckpoints(tmp_path)
    save(checkpoints, visited(fd.ClientState(0), [1]), path_of(tmp_path, 1))
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(FormatError, match=name):
        checkpoints.load(path_of(tmp_path, 1))


def test_a_run_goes_on_from_the_clients_file_of_the_first_release(tmp_path):
    released = Path(__file__).parents[1] / "serialization/format_1/client_state.fedra"
    shutil.copy(released, tmp_path / "round-000002.clients.fedra")
    path_of(tmp_path, 2).touch()
    checkpoints = ClientCheckpoints(tmp_path)
    save(checkpoints, visited(checkpoints.load(path_of(tmp_path, 2)), ["bo"]), path_of(tmp_path, 3))
    remove(checkpoints, path_of(tmp_path, 2))
    loaded = checkpoints.load(path_of(tmp_path, 3))
    assert [loaded[id_] for id_ in ("ann", "bo", "new")] == [4, 8, -1]
    assert not list(tmp_path.glob("round-000002*"))
