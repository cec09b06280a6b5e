import contextlib
import gc
import sqlite3

import pytest
import tensorflow as tf

import fedra as fd
from fedra.errors import DataError, ExecutionError, RefusedError
from tests.support.workers import forked_workers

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
