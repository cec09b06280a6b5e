"""Every executor offers the same protocol."""

import numpy as np
import pytest

import fedra as fd
from fedra.executors import (
    CachingExecutor,
    DeviceExecutor,
    FederatingExecutor,
    RemoteExecutor,
    to_python,
    to_value,
)
from fedra.executors.context import call_context
from fedra.runtime import background
from tests.support.computations import total, total_of_rows

subtract = fd.tf_computation(lambda a, b: {"difference": a - b}, "int32", "int32")


@pytest.fixture(params=["device", "caching", "federating", "remote", "caching remote"])
def executor(request):
    if "remote" in request.param:
        made = RemoteExecutor(request.getfixturevalue("addresses")[0])
    elif request.param == "federating":
        made = FederatingExecutor(DeviceExecutor(), {"only": DeviceExecutor()})
    else:
        made = DeviceExecutor()
    made = CachingExecutor(made) if "caching" in request.param else made
    yield made
    background.wait(made.close())


async def _chain(executor, length):
    function, one = (
        await executor.create_value(subtract.definition),
        await executor.create_value(to_value(1)),
    )
    current = await executor.create_value(to_value(100))
    for _ in range(length):
        pair = await executor.create_struct([current, one], ["a", "b"])
        call = await executor.create_call(function, pair)
        for finished in (current, pair):
            finished.release()
        current = await executor.create_selection(call, 0)
        call.release()
    return current


def test_a_chain_of_operations_outlives_the_handles_that_it_came_from(executor):
    async def run():
        result = await _chain(executor, 400)
        assert result.type_signature == fd.to_type("int32")
        return to_python(await result.compute()), to_python(await result.compute())

    assert background.wait(run()) == (-300, -300)


def test_operations_are_type_checked(executor):
    async def run():
        function, text = (
            await executor.create_value(subtract.definition),
            await executor.create_value(to_value("x")),
        )
        with pytest.raises(TypeError, match="wrong type"):
            await executor.create_call(function, text)
        with pytest.raises(TypeError, match="no element 0"):
            await executor.create_selection(text, 0)
        with pytest.raises(TypeError, match="no value to compute"):
            await function.compute()

    background.wait(run())


def test_a_remote_chain_takes_one_round_trip(addresses):
    async def run():
        executor = RemoteExecutor(addresses[0])
        with call_context() as call:
            await (await _chain(executor, 30)).compute()
        await executor.close()
        return call.recorder.counts[call.worker]["round_trips"]

    assert background.wait(run()) == 1


def test_users_can_wrap_an_executor():
    class Counting:
        calls = 0

        def __init__(self, inner):
            self._inner = inner

        async def create_call(self, function, argument=None):
            self.calls += 1
            return await self._inner.create_call(function, argument)

        def __getattr__(self, name):
            return getattr(self._inner, name)

    clients = {name: Counting(DeviceExecutor()) for name in "abc"}
    with fd.Runtime(FederatingExecutor(DeviceExecutor(), clients)):
        assert total(np.arange(9)) == 36
    assert [executor.calls for executor in clients.values()] == [1, 1, 1]


@pytest.mark.parametrize("kind", ["device", "caching", "federating", "remote"])
def test_a_subclass_sees_a_call_on_a_tiny_value(kind, request):
    base, *arguments = {
        "device": lambda: [DeviceExecutor],
        "caching": lambda: [CachingExecutor, DeviceExecutor()],
        "federating": lambda: [FederatingExecutor, DeviceExecutor(), {"only": DeviceExecutor()}],
        "remote": lambda: [RemoteExecutor, request.getfixturevalue("addresses")[0]],
    }[kind]()
    seen = []

    class Watching:
        async def create_call(self, function, argument=None):
            seen.append(to_python(await argument.compute()))
            return await super().create_call(function, argument)

    class Watched(Watching, base):
        pass

    with fd.Runtime(Watched(*arguments)):
        assert subtract(3, 1) == {"difference": 2}
    assert seen == [{"a": 3, "b": 1}]


def test_a_layer_can_read_the_client_data_that_goes_through_it():
    seen = []

    class Watching(DeviceExecutor):
        async def create_call(self, function, argument=None):
            seen.append(to_python(await argument.compute()))
            return await super().create_call(function, argument)

    data = fd.ClientData([[1, 2], [3], [4]]).subset([0, 2])
    with fd.Runtime(FederatingExecutor(DeviceExecutor(), {"only": Watching()})):
        assert total_of_rows(data) == 7
    (cohort,) = seen[-1]
    assert [rows.tolist() for rows in cohort] == [[1, 2], [4]]


def test_held_data_cannot_be_read_at_the_driver():
    value = to_value(fd.held("readings"), "{int64[?]}@CLIENTS")
    with pytest.raises(fd.errors.DataError, match="'readings' stays at its workers"):
        to_python(value)


def test_leaves_run_on_the_named_device():
    with fd.local(backends=fd.backends.TensorFlow(device="cpu:0")):
        assert subtract(3, 1) == {"difference": 2}
    with (
        fd.local(backends=fd.backends.TensorFlow(device="CPU:7")),
        pytest.raises(fd.errors.BackendError, match="no device CPU:7"),
    ):
        subtract(3, 1)
