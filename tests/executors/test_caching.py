import asyncio

import numpy as np
import pytest
import tensorflow as tf

import fedra as fd
from fedra.executors import CachingExecutor, DeviceExecutor, to_python, to_value

add_up = fd.tf_computation(lambda x: tf.reduce_sum(x), "float32[?]")


class Observed(DeviceExecutor):
    """A device that counts what reaches it, and that can be held up or made to fail."""

    def __init__(self):
        super().__init__()
        self.values = self.calls = self.cancelled = 0
        self.fail_at = None
        self.gate = asyncio.Event()
        self.gate.set()

    async def create_value(self, value):
        self.values += 1
        if self.fail_at == "creation":
            raise OSError("injected")
        return await super().create_value(value)

    async def _call(self, function, argument):
        self.calls += 1
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.cancelled += 1
            raise
        if self.fail_at == "compute":
            raise OSError("injected")
        return await super()._call(function, argument)


@pytest.fixture
async def device():
    made = Observed()
    yield made
    await made.close()


async def call(cache, value, computation=add_up):
    argument = await cache.create_value(to_value(value, computation.type_signature.parameter))
    handles = [await cache.create_value(computation.definition), argument]
    handles.append(await cache.create_call(*handles))
    try:
        return to_python(await handles[-1].compute())
    finally:
        for handle in handles:
            handle.release()


async def until(condition):
    while not condition():  # noqa: ASYNC110 - the condition has no event
        await asyncio.sleep(0.005)


async def test_an_equal_call_is_made_once(device):
    cache = CachingExecutor(device)
    assert [await call(cache, [1, 2]), await call(cache, np.array([1, 2]))] == [3, 3]
    assert (device.values, device.calls) == (2, 1)


async def test_all_of_the_content_counts(device):
    cache, array = CachingExecutor(device), np.zeros(2000, np.float32)
    assert await call(cache, array) == 0
    array[1000] = 1
    assert await call(cache, array) == 1


async def test_the_type_counts(device):
    cache = CachingExecutor(device)
    for type_ in ("int32[4]", "uint32[4]", "float32[4]"):
        value = await (await cache.create_value(to_value(np.zeros(4), type_))).compute()
        assert str(value.type_signature) == type_


async def test_a_random_call_is_made_each_time(device):
    cache, draw = (
        CachingExecutor(device),
        fd.tf_computation(lambda x: tf.random.normal([]), "int32"),
    )
    assert len({await call(cache, 0, draw) for _ in range(3)}) == 3


async def test_the_size_is_bounded_and_what_is_reused_stays(device):
    cache, reused = CachingExecutor(device, max_bytes=2**23), np.ones(2**16, np.float32)
    for number in range(100):
        await call(cache, reused)
        await call(cache, np.full(2**15, number))
        assert cache.size <= 2**23
    assert device.calls == 101


@pytest.mark.parametrize("moment", ["creation", "compute"])
async def test_a_failure_is_not_kept(device, moment):
    cache, device.fail_at = CachingExecutor(device), moment
    with pytest.raises(OSError, match="injected"):
        await call(cache, [1])
    assert len(cache) == 0
    device.fail_at = None
    assert await call(cache, [1]) == 1


async def test_work_in_flight_is_shared_and_survives_one_waiter_leaving(device):
    cache = CachingExecutor(device)
    device.gate.clear()
    leaving, *staying = (asyncio.create_task(call(cache, [4])) for _ in range(3))
    await until(lambda: device.calls)
    await asyncio.sleep(0.1)
    leaving.cancel()
    await asyncio.wait([leaving])
    device.gate.set()
    assert await asyncio.gather(*staying) == [4, 4]
    assert (device.calls, device.cancelled) == (1, 0)


async def test_work_stops_when_its_last_waiter_leaves(device):
    cache = CachingExecutor(device)
    device.gate.clear()
    waiter = asyncio.create_task(call(cache, [4]))
    await until(lambda: device.calls)
    waiter.cancel()
    await asyncio.wait([waiter])
    assert device.cancelled == 1
    device.gate.set()
    assert await call(cache, [4]) == 4


async def test_a_call_on_a_tiny_value_is_cached_like_any_other(device):
    noisy = fd.tf_computation(lambda x: x + tf.random.normal([]), "float32[?]")
    with fd.Runtime(CachingExecutor(device)):
        assert [add_up([1, 2]), add_up([1, 2]), add_up([1, 3])] == [3, 3, 4]
        assert (device.values, device.calls) == (3, 2)
        assert noisy([0]) != noisy([0])


async def test_computing_a_value_does_not_have_it_sent_again(device):
    cache, array = CachingExecutor(device), np.ones(10_000, np.float32)
    handle = await cache.create_value(to_value(array, "float32[?]"))
    for _ in range(3):
        await handle.compute()
        assert await call(cache, array) == 10_000
    assert device.values == 2


async def test_the_calls_in_a_struct_run_at_the_same_time(device):
    device.gate.clear()
    function = await device.create_value(add_up.definition)
    arguments = [await device.create_value(to_value([n], "float32[?]")) for n in (1, 2, 3)]
    calls = [await device.create_call(function, argument) for argument in arguments]
    result = asyncio.create_task((await device.create_struct(calls)).compute())
    await until(lambda: device.calls == 3)
    device.gate.set()
    assert list(to_python(await result)) == [1, 2, 3]


async def test_calls_that_share_a_failure_each_report_it(addresses):
    look_up = fd.federated_computation(
        lambda keys: fd.federated_map(lambda key: tf.gather([1, 2], key), keys), "{int32}@CLIENTS"
    )
    async with fd.connect(addresses) as runtime:
        for _ in range(20):
            calls = [runtime.call(look_up, [7, 8]) for _ in range(6)]
            errors = await asyncio.gather(*calls, return_exceptions=True)
            assert {type(error) for error in errors} == {fd.errors.ExecutionError}
