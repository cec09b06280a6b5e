import asyncio
import contextlib
import gc
import json
import sqlite3
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.data.state.versions import backlogs
from fedra.errors import CohortError, DataError, ExecutionError, RefusedError, WorkerError
from fedra.learning.client_checkpoints import ClientCheckpoints
from tests.support.workers import Worker, forked_workers, run_command

AGES = fd.held("patients").select("age")


@fd.federated_computation("{int64[?]}@CLIENTS", "{int64}@CLIENTS", "int64")
def visit(rows, visits, limit=10**6):
    def count(own, before):
        return before + tf.size(own, tf.int64)

    after = fd.federated_map(count, (rows, visits))
    total = fd.federated_sum(after)
    checked = fd.federated_map(
        lambda n: tf.ensure_shape(tf.zeros([tf.cast(n > limit, tf.int32)]), [0]), total
    )
    return {"total": total, "visits": after, "checked": checked}


def advance(data, state, **limit):
    result = visit(data, state.updated_by("visits"), **limit)
    return result["total"], result["visits"]


def test_state_follows_ids_across_samples_and_never_changes(anywhere):
    data, start = fd.ClientData({"a": [1], "b": [1, 2], "c": [1, 2, 3]}), fd.ClientState(100)
    _, first = advance(data.subset(["c", "a"]), start)
    total, second = advance(data.subset(["b", "c"]), first)
    assert total == 102 + 106
    assert [[state[id_] for id_ in "abc"] for state in (start, first, second)] == [
        [100, 100, 100],
        [101, 100, 103],
        [101, 102, 106],
    ]
    assert visit(data, fd.loads(fd.dumps(second)))["visits"] == [102, 104, 109]


@pytest.mark.parametrize(
    ("path", "complaint"),
    [(["age"], "does not lead"), (["total"], "wrong type"), ([], "wrong type")],
)
def test_a_wrong_path_is_named(path, complaint):
    with pytest.raises(TypeError, match=complaint):
        visit([[1]], fd.ClientState(0).updated_by(*path))


def test_state_for_held_data_stays_at_the_workers(at_sites):
    total, state = advance(AGES.subset([1, 5]), fd.ClientState(0))
    assert total == 4
    with pytest.raises(ExecutionError):
        advance(AGES, state, limit=0)
    assert advance(AGES, state)[0] == advance(AGES, state)[0] == 4 + 7
    with pytest.raises(DataError, match="at the workers"):
        state[1]
    with pytest.raises(RefusedError, match="per-client"):
        visit(AGES, state)
    with pytest.raises(ValueError, match="only with held data"):
        visit([[1]], state)


def test_saved_state_outlasts_the_driver_and_the_workers(site_files, tmp_path):
    def launch():
        return forked_workers(
            1,
            data={"patients": site_files["pooled"]},
            client_column="ward",
            state_dir=tmp_path / "state",
        )

    def versions():
        with contextlib.closing(sqlite3.connect(next(tmp_path.rglob("*.sqlite")))) as db:
            return db.execute("SELECT count(*) FROM versions").fetchone()[0]

    def run(state, rounds):
        for _ in range(rounds):
            total, state = advance(AGES, state)
            gc.collect()
        return total, state

    with launch() as addresses, fd.connect(addresses):
        _, state = run(fd.ClientState(0), 3)
        fd.save(state, tmp_path / "checkpoint")
        _, state = run(state, 6)
        assert versions() == 3  # The saved one, the latest, and the one that it was made from.
    with launch() as addresses, fd.connect(addresses):
        assert run(fd.load(tmp_path / "checkpoint"), 1)[0] == 4 * 7
        fd.load(tmp_path / "checkpoint").release()
        gc.collect()
        run(state, 1)
        with pytest.raises(DataError, match="no longer has this ClientState"):
            run(fd.load(tmp_path / "checkpoint"), 1)


def test_state_is_not_mistaken_for_that_of_other_workers(at_sites, remote):
    with at_sites:
        _, state = advance(AGES, fd.ClientState(0))
    with remote, pytest.raises(ValueError, match="at east, west"):
        advance(AGES, state)


@pytest.mark.parametrize("ids", [([7, -1], ["7", "-1", "07"]), (["7", "-1", "x"], [7, -1, 8])])
def test_a_number_and_its_spelling_are_one_client_at_the_driver(ids):
    state = fd.ClientState(0)
    for cohort in ids:
        _, state = advance(fd.ClientData({id_: [1] for id_ in cohort}), state)
    for copy in (state, fd.loads(fd.dumps(state))):
        assert [copy[id_] for id_ in (7, "7", -1, ids[1][2], "unseen")] == [2, 2, 2, 1, 0]


def test_a_round_at_the_driver_allocates_what_its_cohort_needs():
    def peak(population):
        data = fd.ClientData.from_columns({"id": np.arange(population)}, client_column="id")
        _, state = advance(data.select("id"), fd.ClientState(0))
        cohort = data.select("id").subset(range(10))
        advance(cohort, state)
        tracemalloc.start()
        try:
            assert advance(cohort, state)[0] == 20
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10_000) < peak(100) + 40_000  # A copy of a dict of that size would be 300 kB.


def test_a_large_default_is_copied_once_and_shared_by_all_clients_and_calls():
    @fd.federated_computation("{int64[?]}@CLIENTS", "{float32[1000000]}@CLIENTS")
    def first_entries(_, weights):
        return fd.federated_sum(fd.federated_map(lambda own: own[0], weights))

    given = np.ones(10**6, np.float32)
    state, data = fd.ClientState(given), fd.ClientData([[0]] * 6)
    given[0] = 5
    first_entries(data, state)
    tracemalloc.start()
    try:
        assert first_entries(data, state) == 6
        assert tracemalloc.get_traced_memory()[1] < given.nbytes
    finally:
        tracemalloc.stop()


def test_values_of_any_type_are_saved_and_recalled():
    member = "{<name=str,seen=int32[?],log=float32*>}@CLIENTS"
    replace = fd.federated_computation(lambda _, new: new, member, member)
    values = [{"name": b"n" * n, "seen": list(range(n)), "log": [0.5] * (3 - n)} for n in range(3)]
    default = {"name": b"", "seen": [9], "log": []}
    state = fd.loads(fd.dumps(replace(fd.ClientState(default).updated_by(), values)))
    recall = fd.federated_computation(lambda old, _: old, member, "{int32}@CLIENTS")
    found = [own | {"seen": list(own["seen"])} for own in recall(state, [0] * 5)]
    assert found == [*values, default, default]


@pytest.fixture(scope="module")
def _keepers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keepers")
    with contextlib.ExitStack() as stack:
        workers = []
        for name in ("north", "south"):
            np.savez(folder / name, ward=[1, 2], age=[0, 0])
            flags = f"--data=patients={folder / name}.npz", f"--state-dir={folder / name}"
            workers.append(
                stack.enter_context(Worker(f"--name={name}", "--client-column=ward", *flags))
            )
            workers[-1].folder = folder / name
        yield workers


@pytest.fixture
def keepers(_keepers):
    """Two workers with two clients each and no state yet, which a test may restart."""
    for worker in _keepers:
        if worker.process.poll() is not None:
            worker.restart()
        run_command("state", "drop", worker.ready().folder, "--all")
    return _keepers


def connect(workers, **options):
    return fd.connect([worker.address for worker in workers], **options)


def kept_at(worker):
    return json.loads(run_command("state", "list", worker.folder, "--json").output)


def test_a_keeper_that_is_left_off_the_list_is_missed(keepers):
    with connect(keepers):
        _, state = advance(AGES, fd.ClientState(0))
    with connect(keepers[:1]) as runtime:
        with pytest.raises(CohortError, match=r"at south, .*min_workers"):
            advance(AGES, state)
        with pytest.raises(CohortError, match="at south"):
            fd.dumps(state)
        call = runtime.with_options(min_workers=1).run(visit, AGES, state.updated_by("visits"))
        result = asyncio.run(call)
    assert (result.value["total"], list(result.report.left_out)) == (4, ["south"])
    with connect(keepers):
        assert advance(AGES, result.value["visits"])[0] == 2 * 3 + 2 * 2


def test_a_save_that_fails_says_why_and_keeps_nothing(keepers, tmp_path):
    north, south = keepers
    with connect(keepers, min_workers=1):
        _, state = advance(AGES, fd.ClientState(0))
        with pytest.raises(FileNotFoundError):
            fd.save(state, tmp_path / "no" / "folder")
        south.kill()
        with pytest.raises(WorkerError, match=r"cannot be saved now.* at south"):
            fd.save(state, tmp_path / "state")
    assert not list(tmp_path.iterdir())
    assert [version["saved_files"] for version in kept_at(north) + kept_at(south)] == [0, 0]


@pytest.mark.parametrize("in_a_new_driver", [False, True])
def test_a_checkpoint_is_saved_without_a_keeper_which_keeps_its_part_once_it_is_back(
    keepers, tmp_path, in_a_new_driver
):
    south, path = keepers[1], tmp_path / "round-000001.fedra"
    with connect(keepers):
        _, state = advance(AGES, fd.ClientState(0))
        south.kill()
        with pytest.warns(UserWarning, match="while south is away"):
            ClientCheckpoints(tmp_path).save(state, path)
        south.restart()
        if in_a_new_driver:
            backlogs.clear()
            state = ClientCheckpoints(tmp_path).load(path)
        for _ in range(3):
            _, state = advance(AGES, state)
            gc.collect()
        assert advance(AGES, fd.load(path.with_suffix(".clients.fedra")))[0] == 4 * 2
        assert sum(version["saved_files"] for version in kept_at(south)) == 1
        ClientCheckpoints(tmp_path).remove(path)
    assert not any(version["saved_files"] for worker in keepers for version in kept_at(worker))


def test_an_operator_lists_and_drops_saved_state_while_the_worker_runs(keepers, tmp_path):
    north = keepers[0]
    with connect([north]):
        _, first = advance(AGES, fd.ClientState(0))
        fd.save(first, tmp_path / "first")
        _, second = advance(AGES.subset([1]), first)
        saved, following = kept_at(north)
        assert [(v["follows"], v["changed_clients"], v["saved_files"]) for v in kept_at(north)] == [
            (None, 2, 1),
            (saved["id"], 1, 0),
        ]
        assert f"{saved['id']} at north" in run_command("inspect", tmp_path / "first").output
        assert following["id"] in run_command("state", "list", north.folder).output
        assert "not the id" in run_command("state", "drop", north.folder, "unknown").output
        assert "Dropped 0" in run_command("state", "drop", north.folder, "--unused-for=1").output
        assert "Dropped 1" in run_command("state", "drop", north.folder, saved["id"]).output
        with pytest.raises(DataError, match="operator drops"):
            advance(AGES, first)
        assert advance(AGES, second)[0] == 3 + 2


def test_one_new_id_that_is_text_leaves_the_others_their_state(keepers):
    south = keepers[1]
    with connect([south]):
        _, state = advance(AGES, fd.ClientState(0))
        for ids, expected in ((["1", "2", "annex"], 2 + 2 + 1), ([1, 2], 3 + 3)):
            np.savez(south.folder, ward=ids, age=[0] * len(ids))
            south.restart()
            total, state = advance(AGES, state)
            assert total == expected
