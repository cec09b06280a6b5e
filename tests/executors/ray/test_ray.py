"""`on_ray` with a cluster that it starts itself."""

import asyncio
import ipaddress
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray
import tensorflow as tf
import torch

import fedra as fd
from fedra.errors import DataError, ExecutionError, SumOverflowError, WorkerError
from tests.learning import regression
from tests.learning.torch.architectures import ARCHITECTURES, classify
from tests.learning.torch.plain_loop import assert_same_weights, plain_round
from tests.support import actors
from tests.support.actors import CLIENTS, LIGHT, RECORDED, inside, run
from tests.support.computations import count_slowly, through_clients, total, total_of_rows
from tests.support.crashing import total_or_abort
from tests.support.isolation import can_cut_network, has_only_loopback
from tests.support.workers import free_address, wait_until

pytestmark = pytest.mark.isolated


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"address": 4}, TypeError, "Did you mean workers="),
        ({"address": "head"}, ValueError, "Write HOST:PORT"),
        ({"address": "ray://127.0.0.1:10001"}, ValueError, "ray job submit"),
        ({"workers": 0}, ValueError, "workers must be a whole number that is at least 1"),
        (
            {"workers": 2, "min_workers": 3},
            ValueError,
            "workers must be a whole number that is at least 3",
        ),
        ({"timeout": 0}, ValueError, "timeout must be a positive"),
        ({"resources": 2}, TypeError, "must be a mapping"),
        ({"resources": {"num_gpus": 1}}, ValueError, "calls that resource 'GPU'"),
        ({"resources": {"CPU": -1}}, ValueError, "from 0 up"),
        ({"resources": {"CPU": 1.5}}, ValueError, "must be whole"),
        ({"resources": {"CPU": 0}}, ValueError, "at least one resource"),
        ({"data": ["a.csv"]}, TypeError, "files by name"),
        ({"data": {"rows": "nothing-*.csv"}}, DataError, "No file matches"),
    ],
)
def test_bad_options_are_refused_before_ray_starts(options, error, advice):
    with pytest.raises(error, match=advice):
        fd.on_ray(**options)
    assert not ray.is_initialized()


def test_an_address_with_no_cluster_is_an_error_and_so_is_one_from_the_environment(monkeypatch):
    address = free_address()
    with pytest.raises(WorkerError, match=f"Cannot join a Ray cluster at {address}"):
        fd.on_ray(address)
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(WorkerError, match=f"Cannot join a Ray cluster at {address}"):
        fd.on_ray()


@pytest.mark.parametrize(
    "internal", ["ray_constants.ENABLE_RAY_CLUSTER", "node.Node.start_api_server", "node.Node"]
)
def test_a_ray_that_cannot_be_confined_is_not_started(internal, monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started."))
    monkeypatch.delattr(f"ray._private.{internal}")
    with pytest.raises(WorkerError, match=r"started none.*call ray\.init\(\)"):
        fd.on_ray()


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"fedra\[ray\]"):
        fd.on_ray()


@pytest.fixture(scope="module")
def earlier_processes():
    """Where there is only loopback anyway, other modules share this process, and leave children."""
    return set(psutil.Process().children(recursive=True))


@pytest.fixture(scope="module")
def runtime(earlier_processes):
    """It is made on a thread that ends, on a machine that Ray could serve at another address."""
    if can_cut_network() and has_only_loopback() and "FEDRA_TESTS_ISOLATED" in os.environ:
        for line in ("address add 192.0.2.1/32 dev lo", "route add default dev lo src 192.0.2.1"):
            subprocess.run(["ip", *line.split()], check=True)
    with ThreadPoolExecutor(1) as thread:
        made = thread.submit(fd.on_ray, workers=2).result()
    yield made
    made.close()


def test_the_cluster_listens_on_loopback_and_has_no_usage_reporter(runtime):
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    hosts = {
        ipaddress.ip_address(socket.laddr.ip.removeprefix("::ffff:"))
        for process in processes
        for socket in process.net_connections()
        if socket.status == psutil.CONN_LISTEN
    }
    assert hosts == {ipaddress.ip_address("127.0.0.1")}
    assert not any("dashboard.py" in word for process in processes for word in process.cmdline())
    assert inside(runtime, lambda _: os.environ["RAY_USAGE_STATS_ENABLED"]) == ["0", "0"]
    assert "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ


def test_a_pytorch_module_trains_as_in_a_plain_loop(runtime):
    module, clients = ARCHITECTURES["convolutional"].build()
    process = fd.learning.fed_avg(
        fd.learning.from_torch(module, batch_loss=classify), client_optimizer=fd.learning.sgd(0.1)
    )
    with runtime.with_options():
        state, _ = process.next(process.initialize(), fd.ClientData(clients).batch(4))
    plain_round(module, clients, classify, lambda own: torch.optim.SGD(own, 0.1), 4)
    assert_same_weights(process.weights(state), module)


def test_actors_train_their_clients_in_lockstep(runtime):
    def spy(_):
        from fedra.backends.lockstep import Lockstep

        run_parts = Lockstep._run_parts

        def recording(self, parts, *rest):
            results = run_parts(self, parts, *rest)
            Lockstep.had_factors = any(self._has_factors(part.variant) for part in parts)
            return results

        Lockstep._run_parts = recording

    def had_factors(_):
        return getattr(sys.modules["fedra.backends.lockstep"].Lockstep, "had_factors", False)

    torch.manual_seed(0)
    module = torch.nn.Linear(2**9, 2**8)
    clients = [(torch.rand(4, 2**9), torch.randint(4, (4,))) for _ in range(64)]
    process = fd.learning.fed_avg(
        fd.learning.from_torch(module, batch_loss=classify), client_optimizer=fd.learning.sgd(0.1)
    )
    inside(runtime, spy)
    with runtime.with_options():
        state, _ = process.next(process.initialize(), fd.ClientData(clients).batch(2))
    plain_round(module, clients, classify, lambda own: torch.optim.SGD(own, 0.1), 2)
    assert_same_weights(process.weights(state), module)
    assert inside(runtime, had_factors) == [True, True]


@pytest.mark.parametrize("row", RECORDED)
def test_operators_give_the_recorded_results(runtime, row):
    actors.assert_as_recorded(row, runtime)


def test_fed_avg(runtime):
    with runtime.with_options():
        weights = regression.run(actors.fed_avg(), CLIENTS, 3)
    actors.assert_is_fed_avg(weights, 3)


def test_a_report_covers_each_actor(runtime):
    result = run(runtime, total, range(10))
    assert (result.value, result.report.clients, result.report.attempts) == (45, 10, 1)
    shares = {name: (w.clients, w.round_trips) for name, w in result.report.workers.items()}
    assert shares == {"actor-0": (5, 1), "actor-1": (5, 1)}
    at_actors = {(s.worker, s.path) for s in result.report.stages if s.clients}
    assert at_actors == {("actor-0", "fused"), ("actor-1", "fused")}


def test_the_backends_of_a_call_apply_to_the_actors(runtime):
    general = runtime.with_options(backends=LIGHT)
    assert {s.path for s in run(general, total, range(11)).report.stages} == {"general"}
    assert {s.path for s in general.explain(total).stages} == {"general"}
    assert ("actor-1", "fused") in {(s.worker, s.path) for s in runtime.explain(total).stages}


@pytest.fixture
def puts(monkeypatch):
    """The sizes of the large things that the driver puts into the object store."""
    sizes, put = [], ray.put

    def counting(parcel):
        sizes.extend([parcel.size] * (parcel.size > 10**5))
        return put(parcel)

    monkeypatch.setattr(ray, "put", counting)
    return sizes


@fd.federated_computation("float32[?]@SERVER", "{int32}@CLIENTS")
def look_up(table, keys):
    found = fd.federated_map(lambda own, key: own[key], [fd.federated_broadcast(table), keys])
    return fd.federated_sum(found)


def sent(result):
    return sum(worker.bytes_sent for worker in result.report.workers.values())


def test_a_broadcast_is_stored_once_and_again_only_if_it_changes(runtime, puts):
    table = np.arange(250_000, dtype=np.float32)
    first = run(runtime, look_up, table, [1, 2, 3, 4])
    assert (first.value, len(first.report.workers), len(puts)) == (10, 2, 1)
    assert table.nbytes < sent(first) < 1.1 * table.nbytes
    assert (run(runtime, look_up, table, [5, 6]).value, len(puts)) == (11, 1)
    table[5] = 0
    assert (run(runtime, look_up, table, [5, 6]).value, len(puts)) == (6, 2)


def test_client_data_is_placed_once(runtime, puts):
    data = fd.ClientData([np.full(5000, client) for client in range(40)])
    assert run(runtime, total_of_rows, data).value == 5000 * sum(range(40))
    assert len(puts) == 2
    for round_ in range(3):
        cohort = data.sample(10, seed=round_).shuffle(round_)
        result = run(runtime, total_of_rows, cohort)
        assert result.value == 5000 * sum(cohort.ids)
        assert sent(result) < 2000
    assert len(puts) == 2


def test_actors_keep_nothing_of_past_calls(runtime):
    def entries_after(rounds):
        for round_ in range(rounds):
            run(runtime, total, [round_, 1, 2, 3])
        return np.array(inside(runtime, lambda actor: actor._service.handle_count))

    assert (entries_after(3) >= entries_after(20)).all()


def test_values_between_stages_stay_with_their_clients(runtime):
    @fd.federated_computation("{float64}@CLIENTS")
    def centred(values):
        noisy = fd.federated_map(lambda x: x + tf.random.uniform([], dtype=tf.float64), values)
        return noisy - fd.federated_broadcast(fd.federated_mean(noisy))

    offsets = run(runtime, centred, [0.0, 10.0, 20.0, 30.0]).value
    assert sum(offsets) == pytest.approx(0, abs=1e-12)
    assert offsets == pytest.approx([-15, -5, 5, 15], abs=1)


def test_large_and_textual_results_come_back_in_order(runtime):
    texts = [b"\xff" * 200_000, b"", b"a\x00b"]
    assert run(runtime, through_clients("str"), texts).value == texts


def test_client_state_goes_with_client_data(runtime):
    count = fd.federated_computation(lambda _, n: n + 1, "{int64[?]}@CLIENTS", "{int32}@CLIENTS")
    data, seen = fd.ClientData({name: np.arange(2) for name in "abc"}), fd.ClientState(0)
    for cohort in ("ac", "abc"):
        seen = run(runtime, count, data.subset(list(cohort)), seen.updated_by()).value
    assert [seen[name] for name in "abc"] == [2, 1, 2]


def test_an_error_names_its_client_and_actor_and_is_not_retried(runtime):
    with pytest.raises(ExecutionError, match="in look_up, client 3, worker actor-1"):
        run(runtime, look_up, np.ones(3, np.float32), [0, 1, 2, 9])
    with pytest.raises(SumOverflowError):
        run(runtime, total, [2**31 - 1, 1])
    with pytest.raises(DataError, match=r"give on_ray\(\) its files"):
        run(runtime, total_of_rows, fd.held("rows"))
    assert run(runtime, total, [1, 2]).value == 3


async def test_calls_overlap_and_cancelling_one_stops_its_work(runtime):
    def running():
        return inside(runtime, lambda actor: len(actor._device._running))

    def is_idle():
        return not any(
            psutil.Process(pid).cpu_percent(0.2) > 30 for pid in actors.process_ids(runtime)
        )

    slow = asyncio.create_task(runtime.call(count_slowly, [600.0, 600.0]))
    await asyncio.to_thread(wait_until, lambda: running() == [1, 1])
    totals = await asyncio.gather(*(runtime.call(total, [n, n, 1]) for n in range(20)))
    assert totals == [2 * n + 1 for n in range(20)]
    slow.cancel()
    await asyncio.to_thread(wait_until, lambda: running() == [0, 0] and is_idle())


def test_a_late_actor_is_left_out(runtime):
    run(runtime, count_slowly, [0.0, 0.0])
    with pytest.raises(WorkerError, match="late_after"):
        run(runtime.with_options(late_after=0.5), count_slowly, [600.0, 600.0])


def test_a_client_that_aborts_its_actor_is_named_after_two_deaths(runtime):
    with pytest.raises(WorkerError, match="client 1: actor-1 died twice"):
        run(runtime, total_or_abort, [[1], [-1]])
    assert run(runtime, total, [1, 2]).report.left_out == {}


def test_a_second_runtime_that_fails_leaves_the_cluster_to_the_first(runtime):
    with pytest.raises(WorkerError, match=r"room for 0 of the 1 actors.*'telescope'"):
        fd.on_ray(resources={"telescope": 1})
    with pytest.raises(ValueError, match=r"call ray.shutdown\(\) first"):
        fd.on_ray(free_address())
    assert run(runtime, total, [1, 2]).value == 3


def test_closing_ends_the_cluster(runtime, earlier_processes):
    processes = set(psutil.Process().children(recursive=True)) - earlier_processes
    assert processes
    runtime.close()
    assert not ray.is_initialized()
    assert not psutil.wait_procs(processes, timeout=60)[1]
