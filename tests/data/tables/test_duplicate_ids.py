"""Sites without names, whose files are one client each."""

import contextlib
import json

import numpy as np
import pytest

import fedra as fd
from fedra.data.tables.duplicate_ids import aliases
from fedra.serialization import container
from fedra.values.digests import digest_of
from tests.support.computations import total_of_rows
from tests.support.workers import Worker

FILES = {"one/data.npz": 1, "two/data.npz": 10, "two/other.npz": 100}
ROWS = fd.held("rows").select("n")


@pytest.fixture(scope="module")
def unnamed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("namesakes")
    with contextlib.ExitStack() as stack:
        workers = []
        for name, number in FILES.items():
            (folder / name).parent.mkdir(exist_ok=True)
            np.savez(folder / name, n=[number])
            audit = folder / f"{number}.jsonl"
            flags = f"--data=rows={folder / name}", "--release=all", f"--audit-log={audit}"
            workers.append(stack.enter_context(Worker(*flags)))
            workers[-1].audit = audit
        yield workers


def connect(workers):
    return fd.connect([worker.address for worker in workers])


def test_files_with_one_name_are_different_clients_and_others_keep_their_ids(unnamed):
    seeds_of = fd.federated_computation(lambda _, s: s, "{int64[?]}@CLIENTS", "{int64[2]}@CLIENTS")

    def draws(rows):
        samples = [total_of_rows(rows.sample(1, seed=seed)) for seed in range(12)]
        return samples, np.array(seeds_of(rows, fd.client_seeds(0))).tolist()

    expected = draws(fd.ClientData({"data": [1], "data/2": [10], "other": [100]}))
    with connect(unnamed):
        assert draws(ROWS) == expected
        assert [total_of_rows(ROWS.subset([id_])) for id_ in ("data", "data/2")] == [1, 10]
    assert set(expected[0]) == {1, 10, 100}
    entries = map(json.loads, unnamed[1].audit.read_text().splitlines())
    sources = [source for entry in entries for source in entry.get("data", [entry])]
    assert {source["dataset"] for source in sources if "dataset" in source} == {"rows"}


def test_a_client_keeps_its_state_when_a_namesake_joins(unnamed):
    count = fd.federated_computation(lambda _, n: n + 1, "{int64[?]}@CLIENTS", "{int32}@CLIENTS")
    with connect(unnamed[1:2]):
        state = count(ROWS, fd.ClientState(0).updated_by())
    with connect(unnamed[:2]):
        assert count(ROWS, count(ROWS, state.updated_by())) == [2, 3]


def test_a_run_that_began_with_shared_ids_keeps_them_through_calls_and_saves(unnamed):
    count = fd.federated_computation(lambda _, n: n + 1, "{int64[?]}@CLIENTS", "{int32}@CLIENTS")
    with connect(unnamed[:2]):
        saved = fd.dumps(count(ROWS, fd.ClientState(0).updated_by()))
        document, buffers = container.unwrap(saved)
        document.client_state.ClearField("numbers_namesakes")
        earlier = b"".join(container.wrap(document, buffers))
        for stored, expected in ((saved, [3]), (earlier, [3, 3])):
            state = fd.loads(fd.dumps(count(ROWS, fd.loads(stored).updated_by())))
            assert count(ROWS.subset(["data"]), state) == expected


def test_a_worker_keeps_its_own_name_as_its_id_and_datasets_do_not_collide():
    east = digest_of("east")
    workers = [("host:1", {"a": east}), ("east", {"a": east}), ("host:2", {"b": east})]
    assert aliases(workers) == [{"a": "a=2"}, {}, {}]
