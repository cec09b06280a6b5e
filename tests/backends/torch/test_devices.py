"""What the PyTorch backend would do on a GPU, tried with fake tensors and injected failures."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import fedra as fd
from fedra import aggregators, learning
from fedra.backends.torch import devices, engine
from fedra.backends.uploads import Uploads
from fedra.errors import BackendError
from fedra.executors.device.stage_runs import StageRunner
from fedra.formats.effects import ATEN_FORMAT
from tests.learning.torch.architectures import ARCHITECTURES

HOLDING = "torch:zero_copy=false"


class FakeDevice(devices.Device):
    """A device whose tensors have no contents, and are not on the CPU.

    An op fails if it mixes them with the host's tensors, or if it waits for their contents.
    """

    def __init__(self):
        super().__init__("CPU:0", torch.device("cpu"), shares_memory=False)
        self.mode, self.fetched = FakeTensorMode(), []
        self.location = torch.device("meta")

    def place(self, array):
        array = np.asarray(array)
        return torch.empty(array.shape, dtype=devices.dtype_of(array.dtype), device=self.location)

    def fetch(self, tensor):
        self.fetched.append(tuple(tensor.shape))
        return np.ones(tuple(tensor.shape), bool)


@pytest.mark.parametrize(("name", "count"), [("mlp", 8), ("convolutional", 1), ("transformer", 1)])
def test_a_shard_stays_on_its_device_and_waits_for_it_only_once(name, count, monkeypatch):
    architecture = ARCHITECTURES[name]
    module, clients = architecture.build()
    process = learning.fed_avg(
        learning.from_torch(module, batch_loss=architecture.batch_loss),
        client_optimizer=learning.adam() if count > 1 else learning.sgd(0.1),
        aggregator=aggregators.secure_mean(1.0) if count > 1 else None,
    )
    shards = []
    run_shard = StageRunner.run_shard
    monkeypatch.setattr(StageRunner, "run_shard", lambda *a: shards.append(a) or run_shard(*a))
    with fd.local(threads=1):
        process.next(process.initialize(), fd.ClientData(clients[-1:] * count).shuffle(0).batch(4))
    ((_, stage, shared, *_, shard),) = shards
    device = FakeDevice()
    on_gpu = fd.backends.Torch(device="cuda")
    monkeypatch.setattr(type(on_gpu), "_engine", lambda *_, **__: engine.TorchEngine(device, True))
    opened = {leaf: on_gpu._open_leaf(leaf) for leaf in stage.leaves if leaf.format == ATEN_FORMAT}
    monkeypatch.setattr(type(on_gpu), "_open_leaf", lambda _, leaf: opened[leaf])
    loop = on_gpu.fuse_client_stage(stage, shard.records)
    with device.mode:
        *totals, _ = loop([*shared, shard.records], fd.backends.Cancellation())
    assert {total.buffer.device.type for total in totals} == {"meta"}
    assert [total.shape for total in totals] == [slot.type.shape for slot in stage.state]
    assert device.fetched == [()]


@contextlib.contextmanager
def out_of_memory_when(is_too_much, monkeypatch):
    """Has taking rows of a table fail as a GPU would. Gives the shapes that were asked for."""
    asked, take = [], engine.TorchEngine.take

    def failing(self, data, rows):
        asked.append((len(data), *rows.shape))
        if is_too_much(len(data), rows.shape):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return take(self, data, rows)

    monkeypatch.setattr(engine.TorchEngine, "take", failing)
    yield asked


@fd.federated_computation("{float32[?,3]}@CLIENTS")
def sums_of(rows):
    own = fd.federated_map(lambda x: torch.sum(x), rows)
    return own, fd.federated_sum(own)


def test_a_group_that_does_not_fit_is_halved_for_good(monkeypatch):
    clients = [np.full((2, 3), n) for n in range(100)]
    with (
        out_of_memory_when(lambda _, shape: shape[0] > 30, monkeypatch) as asked,
        fd.local(backends=HOLDING),
    ):
        for _ in range(2):
            assert sums_of(clients) == ([6 * n for n in range(100)], 6 * 4950)
            clients = [x.astype(np.float32) + 0 for x in clients]
    assert [group for _, group, _ in asked] == [100, 50] + [25] * 8


def test_a_shard_whose_rows_do_not_fit_is_run_in_parts(monkeypatch):
    def upload(self, array):
        if array.nbytes > 30 * 24:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return devices.from_numpy(array).clone()

    monkeypatch.setattr(devices.Device, "_upload", upload)
    devices.named.cache_clear()
    with fd.local(backends=HOLDING):
        found = sums_of([np.full((2, 3), n) for n in range(100)])
    devices.named.cache_clear()
    assert found == ([6 * n for n in range(100)], 6 * 4950)


def test_uploads_are_kept_while_the_host_has_the_array_and_there_is_room():
    uploaded = []
    uploads = Uploads("GPU:0", lambda array: uploaded.append(array.size), max_bytes=20_000)
    first, second, writeable = np.zeros(1000), np.zeros(2000), np.zeros(1001)
    first.flags.writeable = second.flags.writeable = False
    for array in (first, first, writeable, writeable, second, second, first):
        uploads.copy_of(array)
    assert uploaded == [1000, 1001, 1001, 2000, 1000]
    del array, first
    assert not uploads._copies


def test_a_gpu_that_is_not_there_is_an_error():
    with fd.local(backends="torch:device=cuda:99"), pytest.raises(BackendError, match="CUDA:99"):
        fd.torch_computation(lambda x: -x, "float32")(1)


def test_shards_leave_the_users_number_of_threads_alone():
    before = torch.get_num_threads()
    with fd.local(threads=2):
        sums_of([np.ones((2, 3))] * 4)
    with ThreadPoolExecutor(1) as new_thread:
        assert (
            torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == before
        )


@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_reversed_array_from_another_backend_is_taken(rows):
    reverse = fd.array_computation(lambda x: x[::-1, ::-1], "float32[?,1]")
    double = fd.torch_computation(lambda x: 2 * x, "float32[?,1]")
    both = fd.federated_computation(lambda x: double(reverse(x)), "float32[?,1]")
    with fd.local(backends=["numpy", "torch"]):
        assert both(np.float32([[1], [2]])[:rows]).tolist() == [[4], [2]][2 - rows :]
