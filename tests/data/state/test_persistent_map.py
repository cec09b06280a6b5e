import random

from fedra.data.state import persistent_map
from fedra.data.state.persistent_map import PersistentMap


def test_every_version_equals_a_dict_and_knows_how_it_differs_from_any_other():
    chance = random.Random(0)
    versions = [(PersistentMap(), {})]
    for _ in range(60):
        earlier, expected = chance.choice(versions[-3:])
        keys = [chance.choice([int, str])(chance.randrange(-500, 500)) for _ in range(70)]
        entries = {key: object() for key in keys[: chance.randrange(70)]}
        versions.append((earlier.updated(entries), expected | entries))
    for found, expected in versions:
        other, others = chance.choice(versions)
        assert (len(found), dict(found)) == (len(expected), expected)
        assert set(found.changed_since(other)) == {
            key for key in expected if others.get(key) is not expected[key]
        }


def test_keys_with_one_hash_stay_apart(monkeypatch):
    monkeypatch.setattr(persistent_map, "_hash", lambda key: 5)
    entries = {key: key for key in range(100)}
    assert dict(PersistentMap().updated(entries).updated({7: 0})) == entries | {7: 0}
