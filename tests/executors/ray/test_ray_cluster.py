"""`on_ray` in a session that the user has opened, on a cluster of two nodes, with faults."""

import os
import signal

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import fedra as fd
from fedra.errors import DataError, RefusedError, WorkerError
from fedra.executors.federating import merging
from fedra.executors.ray.local_cluster import confined_to_this_machine
from tests.learning import regression
from tests.learning.regression import BATCH
from tests.support import actors
from tests.support.actors import CLIENTS, LIGHT, RECORDED, inside, killed_mid_request, run
from tests.support.computations import total
from tests.support.workers import wait_until

pytestmark = pytest.mark.isolated

HELD = fd.held("rows").select("x", "y")
SLOT = {"CPU": 0, "slot": 1}
add_vectors = fd.federated_computation(fd.federated_sum, "{int64[20000]}@CLIENTS")
add_rows = fd.federated_computation(
    lambda rows: fd.federated_sum(fd.sequence_sum(rows)), "{int64*}@CLIENTS"
)


@pytest.fixture(scope="module")
def cluster():
    """Each node has its own scheduler and object store."""
    with confined_to_this_machine():
        nodes = Cluster()
        for cpus in (2, 1):
            nodes.add_node(num_cpus=cpus, resources={"slot": 3}, object_store_memory=2**28)
        ray.init(nodes.address, log_to_driver=False)
    nodes.wait_for_nodes()
    yield nodes
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture(scope="module")
def three_actors(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    for part, ids in enumerate([range(4), range(4, 7)]):
        x, y = map(np.concatenate, zip(*(CLIENTS[id_] for id_ in ids), strict=True))
        owners = np.repeat(ids, [len(CLIENTS[id_][1]) for id_ in ids])
        np.savez(folder / f"part-{part}.npz", x=x, y=y, client=owners)
    runtime = fd.on_ray(
        data={"rows": folder / "part-*.npz"}, client_column="client", state_dir=folder / "state"
    )
    yield runtime
    runtime.close()


@pytest.fixture
def runtime(three_actors, monkeypatch):
    """An actor for each CPU, which is then enough for a tree."""
    monkeypatch.setattr(merging, "FAN_IN", 2)
    with three_actors.with_options(timeout=120) as patient:
        yield patient


def node_ids(runtime):
    return inside(runtime, lambda _: ray.get_runtime_context().get_node_id())


def test_actors_fill_both_nodes(runtime):
    nodes = node_ids(runtime)
    assert (len(nodes), len(set(nodes))) == (3, 2)


def test_fed_avg_is_unchanged_by_an_actor_killed_mid_round(runtime):
    process, data = actors.fed_avg(), fd.ClientData(CLIENTS).batch(BATCH)
    state, _ = process.next(process.initialize(), data)
    actors.assert_is_fed_avg(process.weights(state), 1)
    with killed_mid_request(runtime, 1):
        state, _ = process.next(state, data)
    state, _ = process.next(state, data)
    actors.assert_is_fed_avg(process.weights(state), 3)


@pytest.mark.parametrize("row", RECORDED)
def test_operators_give_the_recorded_results_after_that(runtime, row):
    actors.assert_as_recorded(row, runtime)


def test_a_tree_keeps_the_order_of_the_clients_and_has_what_the_merge_captures(runtime):
    join = fd.tf_computation(lambda left, gap, right: left + gap + right)

    @fd.federated_computation("{str}@CLIENTS", "str")
    def spell(letters, gap):
        def add(left, right):
            return join(left, gap, right)

        return fd.federated_aggregate(letters, "", add, add, lambda word: word)

    result = run(runtime, spell, list("abcdef"), "-")
    assert result.value == b"-a-b--c-d--e-f"
    assert [worker.round_trips for worker in result.report.workers.values()] == [3, 1, 1]


def test_actors_read_their_own_shares_of_the_files(runtime):
    assert inside(runtime, lambda actor: actor._datasets["rows"].ids.tolist()) == [
        [0, 1],
        [2, 3, 4],
        [5, 6],
    ]
    assert HELD.batch(BATCH).type_signature == fd.ClientData(CLIENTS).batch(BATCH).type_signature


def test_held_data_and_its_state_outlast_an_actor(runtime):
    process = fd.learning.scaffold(regression.model(), client_learning_rate=0.1, population=7)

    def next_round(state, data, seed):
        return process.next(state, data.sample(5, seed=seed).shuffle(seed).batch(BATCH))[0]

    state = next_round(process.initialize(), HELD, 0)
    with killed_mid_request(runtime, 2):
        state = next_round(state, HELD, 1)
    state = next_round(state, HELD, 2)
    with fd.local():
        expected = process.initialize()
        for seed in range(3):
            expected = next_round(expected, fd.ClientData(CLIENTS), seed)
    np.testing.assert_allclose(process.weights(state), process.weights(expected), rtol=1e-10)


@pytest.fixture(scope="class")
def six(cluster):
    runtime = fd.on_ray(cluster.address, resources=SLOT, backends=LIGHT)
    yield runtime
    runtime.close()


class TestManyActors:
    @pytest.fixture
    def vectors(self):
        return np.random.default_rng(0).integers(1000, size=(12, 20_000))

    @pytest.mark.parametrize(("fan_in", "partials"), [(6, 6), (4, 1), (2, 1)])
    def test_with_a_tree_the_driver_receives_one_aggregate(
        self, six, vectors, monkeypatch, fan_in, partials
    ):
        monkeypatch.setattr(merging, "FAN_IN", fan_in)
        result = run(six, add_vectors, vectors)
        np.testing.assert_array_equal(result.value, vectors.sum(axis=0))
        assert [worker.clients for worker in result.report.workers.values()] == [2] * 6
        received = sum(worker.bytes_received for worker in result.report.workers.values())
        # A sum of int64 is kept in two halves, so that it cannot wrap around.
        assert received == pytest.approx(partials * 2 * vectors[0].nbytes, rel=0.01)

    def test_an_actor_may_die_while_its_aggregate_waits_to_be_merged(
        self, six, vectors, monkeypatch
    ):
        nodes, merged = node_ids(six), merging.MergeTree.merged
        remote = next(index for index in (1, 2, 3) if nodes[index] != nodes[0])
        victims = [actors.process_ids(six)[remote]]

        def kill_and_merge(tree, sites):
            if victims:
                os.kill(victims.pop(), signal.SIGKILL)
            return merged(tree, sites)

        monkeypatch.setattr(merging.MergeTree, "merged", kill_and_merge)
        result = run(six.with_options(timeout=120), add_vectors, vectors)
        np.testing.assert_array_equal(result.value, vectors.sum(axis=0))
        assert (result.report.attempts > 1, result.report.clients) == (True, 12)

    def test_a_restarted_actor_gets_its_data_from_the_object_store(self, six):
        data = fd.ClientData([np.full(500, client) for client in range(6)])
        assert run(six, add_rows, data).value == 7500
        with killed_mid_request(six, 3):
            result = run(six.with_options(timeout=120), add_rows, data)
        assert (result.value, len(result.report.workers)) == (7500, 6)
        assert result.report.attempts > 1
        assert result.report.workers["actor-3"].bytes_sent < 4000


def test_closing_frees_the_actors_and_leaves_the_session(cluster):
    wait_until(lambda: ray.available_resources().get("slot") == 6)
    assert ray.get(ray.put(1)) == 1


@pytest.fixture
def files(tmp_path):
    for name, values in (("a", [1, 2]), ("b", [10])):
        np.savez(tmp_path / f"{name}.npz", value=values)
    return [tmp_path / "a.npz", tmp_path / "b.npz"]


def test_a_frozen_actor_is_replaced_unless_its_files_have_changed(cluster, files):
    with fd.on_ray(
        workers=2, resources=SLOT, backends=LIGHT, data={"rows": files}, timeout=4
    ) as runtime:
        patient, frozen = runtime.with_options(timeout=120), actors.process_ids(runtime)[0]
        os.kill(frozen, signal.SIGSTOP)
        result = run(patient, add_rows, fd.held("rows"))
        assert (result.value, result.report.attempts > 1) == (13, True)

        np.savez(files[1], value=[10, 20])
        os.kill(actors.process_ids(runtime)[1], signal.SIGKILL)
        with pytest.raises(RefusedError, match=r"b\.npz has changed"):
            run(patient, add_rows, fd.held("rows"))
        result = run(patient.with_options(min_workers=1), add_rows, fd.held("rows"))
        assert (result.value, list(result.report.left_out)) == (3, ["actor-1"])


def test_bad_files_are_an_error_at_the_start(cluster, files):
    with pytest.raises(DataError, match="The client 'a' is in several files of 'rows'"):
        fd.on_ray(workers=1, resources=SLOT, data={"rows": [*files, files[0]]})
    with pytest.raises(DataError, match=r"worker actor-0: There is no file .*c\.npz"):
        fd.on_ray(workers=1, resources=SLOT, data={"rows": files[0].with_stem("c")})


def test_a_cluster_that_makes_no_room_is_an_error(cluster):
    with pytest.raises(WorkerError, match=r"Ray has started 0 of the 1 actors.*'GPU'"):
        fd.on_ray(resources={"GPU": 1}, timeout=0.5)


def test_with_min_workers_it_starts_with_the_actors_that_fit(cluster):
    whole_node = {"CPU": 0, "slot": 3}
    with fd.on_ray(
        workers=3, min_workers=2, resources=whole_node, backends=LIGHT, timeout=3
    ) as runtime:
        result = run(runtime.with_options(timeout=120), total, range(10))
    assert (result.value, len(result.report.workers)) == (45, 2)
    assert list(result.report.left_out.values()) == ["Ray has not started it."]


def test_saved_state_outlasts_a_runtime_with_a_state_dir(cluster, files, tmp_path):
    types = "{int64*}@CLIENTS", "{int64}@CLIENTS"
    remember = fd.federated_computation(lambda rows, _: fd.sequence_sum(rows), *types)
    recall = fd.federated_computation(lambda _, sums: fd.federated_sum(sums), *types)
    options = {"workers": 1, "resources": SLOT, "backends": LIGHT, "data": {"rows": files}}
    with fd.on_ray(state_dir=tmp_path / "state", **options):
        fd.save(remember(fd.held("rows"), fd.ClientState(0).updated_by()), tmp_path / "saved")
    with fd.on_ray(state_dir=tmp_path / "state", **options):
        assert recall(fd.held("rows"), fd.load(tmp_path / "saved")) == 13
    with fd.on_ray(**options), pytest.raises(DataError, match="on Ray, state_dir"):
        recall(fd.held("rows"), fd.load(tmp_path / "saved"))


def test_the_clients_of_a_lost_node_move_to_the_rest(cluster, three_actors):
    (node,) = cluster.worker_nodes
    cluster.remove_node(node)
    result = run(three_actors.with_options(timeout=2), total, range(10))
    assert (result.value, len(result.report.workers), len(result.report.left_out)) == (45, 2, 1)
    with three_actors.with_options(timeout=1), pytest.raises(WorkerError, match="lacks workers"):
        fd.learning.analytics.count(fd.held("rows").select("y"))


def test_a_session_that_ends_first_is_not_opened_again(cluster, three_actors):
    ray.shutdown()
    with pytest.raises(RefusedError, match="Ray has been shut down"):
        run(three_actors, total, [1, 2])
    three_actors.close()
    assert not ray.is_initialized()


def test_a_runtime_that_connects_by_itself_leaves_the_cluster_running(cluster):
    ray.shutdown()
    with confined_to_this_machine():
        runtime = fd.on_ray(cluster.address, workers=1, resources=SLOT, backends=LIGHT)
    with runtime:
        assert total([1, 2]) == 3
    assert not ray.is_initialized()
    assert cluster.head_node.remaining_processes_alive()
