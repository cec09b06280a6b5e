"""A recording must give exactly what its tape gives, and fail as it does."""

import gc
import sys
import threading
import time

import numpy as np
import pytest
import torch

import fedra as fd
from fedra import learning
from fedra.backends.eager.engine import Run
from fedra.backends.protocol import Cancellation
from fedra.backends.torch import array_ops, guards, own_ops, replays
from fedra.errors import InvalidValueError
from tests.learning.torch.architectures import ARCHITECTURES
from tests.support.workers import run_python


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def warmed_up(function, *arguments):
    """A function that replays `function`, and the list of the calls that still reach Python."""
    calls = []
    replayer = replays.Replayer(lambda given: calls.append(given) or function(*given))
    for _ in range(replays._PLAYS_BEFORE_RECORDING):
        replayer(arguments)
    calls.clear()
    return lambda *given: replayer(given), calls


@pytest.mark.parametrize("name", ["mlp", "convolutional", "residual"])
def test_a_round_is_the_same_to_the_bit_whenever_it_is_recorded(name, monkeypatch):
    architecture, recorded = ARCHITECTURES[name], []
    record = replays.Recorder.function_giving
    monkeypatch.setattr(
        replays.Recorder, "function_giving", lambda *a: recorded.append(record(*a)) or recorded[-1]
    )
    with torch.enable_grad():
        module, clients = architecture.build()
        model = learning.from_torch(module, batch_loss=architecture.batch_loss)
        process = learning.fed_avg(model, client_optimizer=learning.sgd(0.1))
        data, weights = fd.ClientData(clients * 2).batch(2), []
        for plays in (10**9, 1):
            monkeypatch.setattr(replays, "_PLAYS_BEFORE_RECORDING", plays)
            with fd.local(threads=2):
                weights.append(process.weights(process.next(process.initialize(), data)[0]))
    assert recorded
    assert None not in recorded
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_recording_serves_only_its_own_shapes_and_strides():
    play, calls = warmed_up(lambda x: [x.reshape(-1) * len(x)], torch.ones(2, 2))
    x = torch.tensor([[1.0, 2], [3, 4]])
    assert (play(x)[0].tolist(), len(calls)) == ([2, 4, 6, 8], 0)
    assert (play(x.t())[0].tolist(), len(calls)) == ([2, 6, 4, 8], 1)
    assert (play(x[:1])[0].tolist(), len(calls)) == ([1, 2], 2)


def test_a_tape_in_steady_use_records_another_layout_at_its_second_play():
    play, calls = warmed_up(lambda x: [x * len(x)], torch.ones(2))
    assert [play(torch.ones(3))[0].tolist() for _ in range(5)] == [[3, 3, 3]] * 5
    assert len(calls) == 2


@pytest.mark.parametrize("kind", [lambda x: x, torch.tensor], ids=["numbers", "tensors"])
def test_constants_that_compare_equal_are_kept_apart(kind):
    numbers, x = [0, 0.0, -0.0, 1, 1.0], torch.tensor([True])
    constants = list(map(kind, numbers))
    play, calls = warmed_up(lambda x: [(x * constant).clone() for constant in constants], x)
    assert repr([y.item() for y in play(x)]) == repr(numbers)
    assert not calls


def test_a_shards_first_client_needs_no_recording_of_its_own(monkeypatch):
    """Each is added to sums that start as zeros, and there is one first client in a call."""
    plays, add = [], array_ops._OPS["add"]
    monkeypatch.setitem(array_ops._OPS, "add", lambda *a, **k: plays.append(1) or add(*a, **k))
    double = fd.torch_computation(lambda x: 2 * x, "float32[70,70]")
    total = fd.federated_computation(
        lambda xs: fd.federated_sum(fd.federated_map(double, xs)), "{float32[70,70]}@CLIENTS"
    )
    with fd.local(backends="torch:lockstep=false", threads=1):
        for shift in range(2):
            plays.clear()
            values = [np.full((70, 70), n + shift, np.float32) for n in range(12)]
            assert (total(values) == 132 + 24 * shift).all()
    assert len(plays) == 1  # This widens the sum of the whole run.


def test_recording_does_not_import_the_compiler():
    code = """
        import sys, torch
        from fedra.backends.torch import replays
        with torch.no_grad():
            results, play = replays._record(lambda x: [x[0] + 1], [torch.ones(())])
        print(play([torch.zeros(())])[0].item(), "torch._dynamo" in sys.modules)
    """
    assert run_python(code).split() == ["1.0", "False"]


def test_one_tensor_in_two_places_is_not_taken_for_a_rule():
    x = torch.ones(())
    play, calls = warmed_up(lambda a, b: [a - b], x, x)
    assert (play(torch.tensor(5.0), x)[0], calls) == (4, [])


def test_equal_results_do_not_come_to_share_memory():
    play, calls = warmed_up(lambda x: [x + 1, x + 1, (x + 1).t()], torch.ones(2, 2))
    assert len({x.data_ptr() for x in play(torch.ones(2, 2))}) == 3
    assert not calls


@pytest.mark.parametrize(
    ("function", "expected"),
    [(lambda x: [x * x.item()], 9), (lambda x: [x[x > 2].sum()], 3)],
    ids=["a value read by Python", "a shape that depends on values"],
)
def test_what_depends_on_values_is_left_to_python(function, expected):
    play, calls = warmed_up(function, torch.ones(1))
    assert (play(torch.tensor([3.0]))[0], len(calls)) == (expected, 1)


def test_a_fresh_key_is_never_kept():
    play, _ = warmed_up(lambda: [own_ops.OPS["fedra.fresh_key"](torch.device("cpu"))])
    assert len({play()[0].item() for _ in range(5)}) == 5


def test_an_index_is_still_checked():
    def look_up(run, table, index):
        return [guards.GUARDS["embedding.default"](torch.embedding, run, table, index)]

    run, table = Run(Cancellation()), torch.arange(3.0)[:, None]
    play, calls = warmed_up(look_up, run, table, torch.tensor([0]))
    assert play(run, table, torch.tensor([2]))[0] == 2
    with pytest.raises(InvalidValueError, match="out of range"):
        play(run, table, torch.tensor([3]))
    assert not calls


def loss_and_gradient(how):
    def forward(run, scores, labels):
        op = torch.ops.aten.nll_loss_forward.default
        return guards.GUARDS["nll_loss_forward.default"](op, run, scores, labels, None, how, -100)

    def backward(run, scores, labels):
        op, ones = torch.ops.aten.nll_loss_backward.default, torch.ones(() if how else labels.shape)
        operands = ones, scores, labels, None, how, -100, torch.ones(())
        return [guards.GUARDS["nll_loss_backward.default"](op, run, *operands)]

    return forward, backward


@pytest.mark.parametrize("label", [-1, 3, 2**40])
@pytest.mark.parametrize("rows", [(), (2,)], ids=["one row", "a batch"])
@pytest.mark.parametrize("how", [0, 1, 2], ids=["none", "mean", "sum"])
def test_a_label_is_still_checked(how, rows, label):
    run, scores, good = Run(Cancellation()), torch.ones(*rows, 3), torch.full(rows, 2)
    for function in loss_and_gradient(how):
        play, calls = warmed_up(function, run, scores, good)
        assert not play(run, scores, torch.full(rows, -100))[0].nan_to_num().any()
        assert not calls
        with pytest.raises(InvalidValueError, match="out of range"):
            play(run, scores, torch.full(rows, label))


def test_threads_share_a_recording():
    play, _ = warmed_up(lambda x: [(x * 2).add_(1)], torch.ones(3))
    found = {}

    def work(number):
        found[number] = {play(torch.full([3], float(number)))[0][0].item() for _ in range(200)}

    threads = [threading.Thread(target=work, args=[number]) for number in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {0: {1}, 1: {3}, 2: {5}}


def test_a_recording_reaches_its_end_while_another_thread_has_the_global_lock():
    seen = np.zeros(1)
    arguments = torch.ones(800, 800), torch.from_numpy(seen)
    play, _ = warmed_up(lambda x, done: [done.add_((x @ x).sum() > 0)], *arguments)
    for _ in range(2):  # The interpreter prepares a recording in its first calls.
        play(*arguments)
    seen[0], thread = 0, threading.Thread(target=play, args=arguments)
    interval, deadline = sys.getswitchinterval(), time.monotonic() + 20
    gc.collect()
    sys.setswitchinterval(60)
    try:
        thread.start()  # This returns when the other thread lets go of the lock.
        while not seen[0] and time.monotonic() < deadline:
            pass
        assert seen[0] == 1
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_of_several_checks_the_first_that_fails_gives_its_message():
    def checked(run, x):
        for at, name in enumerate(["first", "second", "third"]):
            guards.check(run, x[at] > 0, name)
        return [x + 1]

    run = Run(Cancellation())
    play, calls = warmed_up(checked, run, torch.ones(3))
    assert [x.tolist() for x in play(run, torch.ones(3))] == [[2, 2, 2]]
    with pytest.raises(InvalidValueError, match="second"):
        play(run, torch.tensor([1.0, 0, 0]))
    assert not calls


def test_pooling_with_channels_side_by_side_chooses_the_same_entries():
    x = torch.from_numpy(np.random.default_rng(0).integers(0, 3, (2, 19, 7, 7))).float()
    x[0, 0, 0, 0] = torch.nan
    op = torch.ops.aten.max_pool2d_with_indices.default
    found = guards.GUARDS["max_pool2d_with_indices.default"](op, None, x, [3, 3], [2, 2], [1, 1])
    torch.testing.assert_close(found, op(x, [3, 3], [2, 2], [1, 1]), equal_nan=True, rtol=0, atol=0)


def test_one_recording_serves_a_pile_of_any_length():
    plays = []
    replayer = replays.Replayer(lambda x: plays.append(1) or [x[0].t() @ x[0]], piles={0})
    for rows in range(1, 40):
        with torch.no_grad():
            assert replayer([torch.ones(rows, 2)])[0].tolist() == [[rows] * 2] * 2
    assert len(plays) == replays._PLAYS_BEFORE_RECORDING
