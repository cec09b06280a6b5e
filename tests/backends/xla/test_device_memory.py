"""XLA on a device with its own memory. With `zero_copy=false`, a CPU acts as one."""

import asyncio
import gc
import logging

import attrs
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fedra as fd
from fedra.backends import XLA
from fedra.backends.xla import engine, memory
from fedra.errors import BackendError, OutOfMemoryError
from fedra.values import sealing
from fedra.values.device_arrays import DeviceArray
from fedra.values.reading import to_python_on_devices
from tests.support.workers import run_python

HOLDING = "xla:zero_copy=false"
# No array of indices, padded or not, has the size of the weights or of a table.
WIDTH = 3000
VECTOR, WEIGHT_BYTES = f"float32[{WIDTH}]", 4 * WIDTH

step = fd.jax_computation(
    lambda w, frozen, batch: w + frozen * jnp.sum(batch.x, 0),
    *(VECTOR, VECTOR, f"<x=float32[?,{WIDTH}]>"),
)


@fd.federated_computation(
    f"{VECTOR}@SERVER", f"{VECTOR}@SERVER", f"{{<x=float32[?,{WIDTH}]>*}}@CLIENTS"
)
def train(weights, frozen, data):
    def local(start, scale, batches):
        return fd.sequence_reduce(batches, start, lambda w, batch: step(w, scale, batch))

    sent = fd.federated_broadcast(weights), fd.federated_broadcast(frozen)
    return fd.federated_mean(fd.federated_map(local, (*sent, data)))


def clients(count):
    """Client `i` has two rows that are all `i`, so it adds `2 * i` to the weights."""
    return fd.ClientData({i: {"x": np.full((2, WIDTH), i, np.float32)} for i in range(count)})


def kept_on_device(runtime, computation, *arguments):
    """The result of a call as the runtime has it, without reading it."""
    call = computation._prepare(arguments, {})
    return runtime._call_and_wait(attrs.evolve(call, read=to_python_on_devices))


@pytest.fixture(autouse=True)
def _fresh_memory():
    memory._shared.cache_clear()
    yield
    memory._shared.cache_clear()


@pytest.fixture
def copies(caplog):
    """Gives the copies since it was last asked, as `(bytes, source, destination)`."""
    caplog.set_level(logging.DEBUG, "fedra.transfers")

    def since_last():
        found = [record.args for record in caplog.records if record.name == "fedra.transfers"]
        caplog.clear()
        return found

    return since_last


def test_cuda_means_gpu_and_only_a_cpu_shares_the_hosts_memory():
    assert XLA(device=["cuda", "GPU", "cuda:1"]) == XLA(device="GPU+GPU:1")
    holding = [XLA(device="GPU"), XLA(device="CPU+TPU"), XLA(zero_copy=False)]
    assert [backend.holds_values for backend in (XLA(), *holding)] == [False, True, True, True]
    assert XLA(device="CPU+TPU").by_device()["CPU:0"].holds_values


def test_a_device_that_is_not_there_is_an_error():
    with fd.local(backends="xla:device=cuda:99"), pytest.raises(BackendError, match="GPU:99"):
        fd.jax_computation(jnp.negative, "float32")(1)


@pytest.mark.parametrize("count", [4, 30], ids=["padded table", "large table"])
def test_later_rounds_copy_neither_weights_nor_data(count, copies):
    data, frozen = clients(count), sealing.lasting(np.ones(WIDTH, np.float32))
    weights = np.zeros(WIDTH, np.float32)
    with fd.local(backends=HOLDING) as runtime:
        for round_ in range(3):
            cohort = data.shuffle(seed=round_).batch(2)
            weights = kept_on_device(runtime, train, weights, frozen, cohort)
            assert isinstance(weights, DeviceArray)
            moved = copies()
            large = [size for size, *_ in moved if size and size % WEIGHT_BYTES == 0]
            assert len(large) == (0 if round_ else 3)
            assert max(size for size, _, destination in moved if destination == "host") == 1
    np.testing.assert_allclose(np.asarray(weights), 3 * (count - 1))
    assert copies() == [(WEIGHT_BYTES, "CPU:0", "host")]


def test_a_copy_is_dropped_with_its_table():
    with fd.local(backends=HOLDING):
        train(np.zeros(WIDTH), np.ones(WIDTH), clients(4).batch(2))
    gc.collect()
    assert not memory.of_device("CPU", True)._uploads._copies


def test_only_a_cohorts_rows_are_uploaded_if_the_table_is_too_large(copies, monkeypatch):
    monkeypatch.setattr(memory, "_USUAL_BYTES", 2 * 100 * WEIGHT_BYTES)
    with fd.local(backends=HOLDING):
        cohort = clients(100).subset([3, 90]).batch(2)
        np.testing.assert_allclose(train(np.zeros(WIDTH), np.ones(WIDTH), cohort), 93)
    assert max(size for size, *_ in copies()) == 4 * WEIGHT_BYTES


def test_an_array_of_another_library_goes_through_the_host(copies):
    ones = np.ones(WIDTH, np.float32)
    foreign = DeviceArray(object(), "other", "CPU:0", ones.shape, ones.dtype, lambda _: ones)
    with fd.local(backends=HOLDING):
        assert fd.jax_computation(jnp.sum, VECTOR)(foreign) == WIDTH
    assert copies()[:2] == [(WEIGHT_BYTES, "CPU:0", "host"), (WEIGHT_BYTES, "host", "CPU:0")]


def fail_above(most, monkeypatch):
    """Makes programs run out of memory on more than `most` clients. Returns the counts tried."""
    counts, run = [], engine.Program.run

    def limited(self, buffers):
        if len(buffers) > 6:  # After the two shared vectors comes the number of clients.
            counts.append(int(buffers[2]))
            if counts[-1] > most:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory.")
        return run(self, buffers)

    monkeypatch.setattr(engine.Program, "run", limited)
    return counts


def test_a_shard_is_halved_until_it_fits(monkeypatch):
    counts = fail_above(2, monkeypatch)
    with fd.local(backends=HOLDING) as runtime:
        call = runtime.run(train, np.zeros(WIDTH), np.ones(WIDTH), clients(8).batch(2))
        result = asyncio.run(call)
    np.testing.assert_allclose(result.value, 7)
    assert counts == [8, 4, 2, 2, 4, 2, 2]
    assert [(s.path, s.fallbacks) for s in result.report.stages] == [("fused", ())] * 2


def test_running_out_of_memory_frees_the_uploads_and_blames_no_client(monkeypatch):
    data = clients(2)
    fail_above(0, monkeypatch)
    with fd.local(backends=HOLDING), pytest.raises(OutOfMemoryError, match="CPU:0") as raised:
        train(np.zeros(WIDTH), np.ones(WIDTH), data.batch(2))
    assert "client" not in str(raised.value)
    assert not memory.of_device("CPU", True)._uploads._copies


def test_each_device_takes_a_shard_and_copies_go_from_device_to_device():
    output = run_python("""
        import asyncio, logging, os
        os.environ["JAX_NUM_CPU_DEVICES"] = "3"
        from tests.backends.xla.test_device_memory import *
        moved, log = [], logging.getLogger("fedra.transfers")
        log.setLevel(logging.DEBUG)
        log.addFilter(lambda record: moved.append(record.args))
        data, frozen = clients(6).batch(2), sealing.lasting(np.ones(WIDTH, np.float32))
        runtime = fd.local(backends=HOLDING, threads=1)
        weights = kept_on_device(runtime, train, np.zeros(WIDTH), frozen, data)
        moved.clear()
        result = asyncio.run(runtime.run(train, weights, frozen, data))
        print(result.value[0], *result.report.stages[0].devices)
        for size, source, destination in sorted(moved):
            if size and size % WEIGHT_BYTES == 0:
                print(size // WIDTH, source, destination)
    """)
    assert output.splitlines() == [
        "10.0 CPU:0 CPU:1 CPU:2",
        *("4 CPU:0 CPU:1", "4 CPU:0 CPU:2", "4 CPU:0 host"),  # The weights, and then the result.
        *("8 CPU:1 CPU:0", "8 CPU:2 CPU:0"),  # The float64 sums.
    ]
