import contextlib
import random
import sqlite3

import numpy as np
import pytest

from fedra.errors import FormatError
from fedra.serialization.state_database import StateDatabase
from fedra.values.conversion import to_value


@pytest.fixture
def db(tmp_path):
    with contextlib.closing(StateDatabase(tmp_path / "state")) as opened:
        with opened.transaction():
            opened.create_tables()
        yield opened


def add(db, token, parent, values):
    db.add(token, parent, ((key, to_value(value)) for key, value in values.items()))


@pytest.mark.parametrize("seed", range(3))
def test_versions_read_as_dicts_do_and_no_value_outlives_them(db, seed):
    chance, keys, expected = random.Random(seed), [*range(6), "a", "b"], {}
    with db.transaction():
        for step in range(120):
            if expected and chance.random() < 0.45:
                token = chance.choice(list(expected))
                db.drop(token)
                del expected[token]
            else:
                parent = chance.choice([None, *expected, *expected])
                changes = {key: 10 * step + keys.index(key) for key in chance.sample(keys, 3)}
                add(db, str(step), parent, changes)
                expected[str(step)] = expected.get(parent, {}) | changes
            for token, values in expected.items():
                found = db.find_all(token)
                assert {key: db.read(at).parts[0] for key, at in found.items()} == values
                assert db.find(token, keys) == list(map(found.get, keys))
            in_use = {value for values in expected.values() for value in values.values()}
            assert db.execute("SELECT count(*) FROM contents").fetchone() == (len(in_use),)


def test_the_work_of_a_round_does_not_depend_on_the_population(db):
    def instructions(population):
        steps = []
        add(db, "0", None, dict.fromkeys(range(population), 0))
        db._db.set_progress_handler(lambda: steps.append(None), 10)
        for round_ in range(1, 6):
            db.find(str(round_ - 1), range(round_, round_ + 10))
            add(db, str(round_), str(round_ - 1), dict.fromkeys(range(round_, round_ + 10), 1))
            db.drop(str(round_ - 1))
        db._db.set_progress_handler(None, 0)
        db.drop("5")
        return len(steps)

    with db.transaction():
        assert instructions(3000) < 1.1 * instructions(30)


def test_a_value_may_be_larger_than_a_blob(db, tmp_path):
    db._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10**7)
    weights = np.arange(5_000_000, dtype=np.float32)
    with db.transaction():
        add(db, "large", None, {1: (weights, "text")})
        found = db.read(*db.find("large", [1]))
        np.testing.assert_array_equal(found.parts[0], weights)
        assert db.changes("large") == (1, pytest.approx(weights.nbytes, rel=0.001))
        db.drop("large")
    db.shrink()
    assert (tmp_path / "state").stat().st_size < 100_000


def test_a_damaged_value_is_noticed(db):
    with db.transaction():
        add(db, "only", None, {1: 2})
        db.execute("UPDATE contents SET value = CAST(value || 'x' AS BLOB)")
        with pytest.raises(FormatError, match="is damaged"):
            db.read(*db.find("only", [1]))
