"""`torch_computation` gives what PyTorch itself does, or refuses with the line and the fix."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F  # noqa: N812

import fedra as fd
from fedra.errors import InvalidValueError, TypeCheckError
from tests.support.workers import run_python

ROWS = "float32[?,3]"


def rows(count):
    return torch.arange(3.0 * count).reshape(count, 3).sin()


def written_through_views(x):
    y = x.clone()
    column, flat = y[:, 1], y.view(-1)
    y.t()[0].mul_(2)
    column += flat[::3]
    y.unsqueeze_(0)[0, :, 2] = 5
    return y, column, flat


FUNCTIONS = {
    "views": written_through_views,
    "sizes": lambda x: (x.sum() / (x.shape[0] + 1) ** 0.5, x.shape[0], x[: x.shape[0] // 2]),
    "pairs of rows": lambda x: (x @ x.T - torch.eye(x.shape[0])).softmax(1),
    "constants": lambda x: x * torch.tensor([1.0, 2.0, 3.0]) + torch.tensor(2.0).item(),
    "one row apart": lambda x: x if x.shape[0] == 1 else x - x.mean(0),
    "masked write": lambda x: x.clone().index_put_((x > 0,), torch.tensor(9.0)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_leaf_gives_what_pytorch_does_for_any_number_of_rows(name):
    leaf = fd.loads(fd.dumps(fd.torch_computation(FUNCTIONS[name], ROWS)))
    for count in (0, 1, 2, 37, 100):
        expected = FUNCTIONS[name](rows(count))
        found = leaf(rows(count))
        for ours, theirs in zip(
            *([x] if torch.is_tensor(expected) else x for x in (found, expected)), strict=True
        ):
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6)


def test_unknown_sizes_are_separate_unless_the_code_needs_them_equal():
    joined = fd.torch_computation(lambda x, y: torch.cat([x, y]), ROWS, ROWS)
    assert joined(rows(2), rows(5)).shape == (7, 3)
    added = fd.torch_computation(lambda x, y: (x + y).mean(), ROWS, ROWS)
    assert added(rows(4), rows(4)) == pytest.approx(2 * rows(4).mean().item())
    with pytest.raises(InvalidValueError, match="must be equal"):
        added(rows(1), rows(4))


def test_a_plain_function_that_uses_pytorch_becomes_a_leaf_and_captures_values():
    @fd.federated_computation("{float32[?,3]}@CLIENTS", "float32[3]@SERVER")
    def total_distance(points, centre):
        sent = fd.federated_broadcast(centre)
        return fd.federated_sum(fd.federated_map(lambda x: torch.dist(x, sent) ** 2, points))

    assert "aten.graph/1" in repr(total_distance)
    expected = sum(((rows(n) - 1) ** 2).sum().item() for n in (2, 3))
    assert total_distance([rows(2), rows(3)], torch.ones(3)) == pytest.approx(expected)


def test_a_leaf_calls_an_array_computation_with_its_checks():
    pick = fd.array_computation(lambda x, at: x[at] // 2, "int64[3]", "int64")
    leaf = fd.torch_computation(lambda x, at: pick(x, at).float().sqrt(), "int64[3]", "int64")
    assert leaf([2, 8, 18], -1) == 3
    with pytest.raises(InvalidValueError, match="out of range"):
        leaf([2, 8, 18], 3)


def test_draws_are_fresh_in_each_call_and_have_the_right_distributions():
    @fd.torch_computation
    def draw():
        ones = torch.ones(100_000)
        return {
            "uniform": torch.rand_like(ones),
            "normal": torch.randn(100_000),
            "kept": F.dropout(ones, 0.25),
            "dice": torch.randint(1, 7, (100_000,)),
            "order": torch.randperm(100),
        }

    first, second = draw(), draw()
    moments = {
        "uniform": (1 / 2, 1 / 12),
        "normal": (0, 1),
        "kept": (1, 1 / 3),
        "dice": (3.5, 35 / 12),
    }
    for name, (mean, variance) in moments.items():
        assert first[name].mean() == pytest.approx(mean, abs=6 * (variance / 100_000) ** 0.5)
        assert first[name].var() == pytest.approx(variance, rel=0.03)
        others = [second[name], np.roll(first[name], 1), first["normal" if mean else "uniform"]]
        assert np.abs(np.corrcoef(first[name], others)[0, 1:]).max() < 0.02
    assert sorted(first["order"]) == list(range(100)) != list(first["order"])


TOTAL = torch.zeros(3)
CALLS = []


def counting_its_calls(x):
    CALLS.append(None)
    return x * len(CALLS)


REFUSED = [
    (lambda x: x / len(x), r"x\.shape\[0\] in place of len"),
    (lambda x: x * 2 if x.shape[0] > 64 else x, "do not branch or loop"),
    (lambda x: x * 2 if x.shape[0] % 2 else x, "do not branch or loop"),
    (lambda x: torch.stack([row.sum() for row in x]), "do not branch or loop"),
    (lambda x: x if x.sum() > 0 else -x, "torch.where in place of `if`"),
    (lambda x: x * x.max().item(), "needs the contents"),
    (lambda x: x[x > 0].sum(), "of masks"),
    (lambda x: x.nonzero(), "needs the contents"),
    (lambda x: torch.from_numpy(np.tanh(x.numpy())), r"no \.numpy\(\)"),
    (lambda x: torch.linalg.eigvalsh(x.T @ x), "_linalg_eigh.*not among those"),
    (lambda x: TOTAL.add_(x.sum(0)), "Register the tensor as a buffer"),
    (lambda x: x + torch.rand(3, generator=torch.Generator()), "generator of its own"),
    (lambda x: F.one_hot(x.long()), "Give num_classes"),
]


@pytest.mark.parametrize(("function", "fix"), REFUSED)
def test_what_cannot_be_captured_is_refused_with_its_line(function, fix):
    with pytest.raises(TypeCheckError, match=fix) as raised:
        fd.torch_computation(function, ROWS)
    assert f"test_torch_leaves.py:{function.__code__.co_firstlineno}: " in str(raised.value)


@pytest.mark.parametrize(
    ("function", "fix"),
    [
        (counting_its_calls, "keep state in Python"),
        (lambda x: x + float(np.random.default_rng().random()), "draw with Python or NumPy"),
        (lambda x: x + (torch.manual_seed(0) and torch.rand(())), "Leave out torch.manual_seed"),
    ],
)
def test_code_that_differs_from_call_to_call_is_refused(function, fix):
    with pytest.raises(TypeCheckError, match=fix):
        fd.torch_computation(function, ROWS)


def test_an_assumption_about_very_large_sizes_is_checked_in_each_call():
    leaf = fd.torch_computation(lambda x: x if x.shape[0] < 10_000 else -x, ROWS)
    assert leaf(rows(9_999)).shape == (9_999, 3)
    with pytest.raises(InvalidValueError, match="too large for the code as traced"):
        leaf(rows(10_000))


def test_capturing_leaves_pytorchs_own_generator_alone():
    before = torch.get_rng_state()
    fd.torch_computation(lambda x: F.dropout(x), ROWS)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_round_has_the_same_digest_in_another_process_without_tensorflow():
    code = """
        import sys
        sys.modules["tensorflow"] = sys.modules["keras"] = None  # Importing either now fails.
        from tests.language.test_torch_leaves import digest_of_a_round
        print(digest_of_a_round())
    """
    assert run_python(code).strip() == digest_of_a_round()


def digest_of_a_round():
    layers = torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 2)
    process = fd.learning.fed_avg(
        torch.nn.Sequential(*layers), loss=F.cross_entropy, client_optimizer=fd.learning.adam()
    )
    return process.computation("{<float32[?,3],int64[?]>*}@CLIENTS").definition.digest
