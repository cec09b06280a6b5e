"""An op for a group of clients gives what PyTorch gives for each of them alone."""

import numpy as np
import pytest
import torch

from fedra.backends.eager.engine import Run
from fedra.backends.protocol import Cancellation
from fedra.backends.torch import batching, devices, opening
from fedra.backends.torch.engine import TorchEngine
from fedra.errors import InvalidValueError
from fedra.formats.aten.graphs import Node, Reference

CLIENTS, ROWS, CLASSES, IGNORED = 4, 5, 3, 1


def call_of(op, operands):
    """A node for an op, and the tensors among its operands."""
    tensors = [x for x in operands if isinstance(x, torch.Tensor)]
    numbers = iter(range(len(tensors)))
    arguments = [Reference(next(numbers)) if isinstance(x, torch.Tensor) else x for x in operands]
    return Node(op, tuple(arguments), {}, 2 if "forward" in op else 1), tensors


def for_the_group(op, *operands, shared=()):
    call, tensors = call_of(op, operands)
    are_batched = [not any(x is other for other in shared) for x in tensors]
    play = opening._player_of(call, devices.named("CPU:0", True))
    return batching.rule_for(call)(play, Run(Cancellation()), tensors, are_batched)


@pytest.fixture
def batches():
    """Scores and labels. All of one client's rows are ignored, and one of another's is NaN."""
    torch.manual_seed(0)
    scores, labels = torch.randn(CLIENTS, ROWS, CLASSES), torch.randint(CLASSES, (CLIENTS, ROWS))
    labels[0], labels[1, 0], scores[1, 0] = IGNORED, IGNORED, torch.nan
    return scores, labels


@pytest.mark.parametrize("has_class_weights", [False, True])
@pytest.mark.parametrize("is_gradient_shared", [False, True])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_a_loss_and_its_gradient(reduction, is_gradient_shared, has_class_weights, batches):
    scores, labels = batches
    weights = torch.rand(CLASSES) if has_class_weights else None
    settings = weights, ["none", "mean", "sum"].index(reduction), IGNORED
    losses, counts = for_the_group(
        "nll_loss_forward.default", *batches, *settings, shared=[weights]
    )
    given = torch.randn(losses.shape[is_gradient_shared:])
    shared = [weights, given] if is_gradient_shared else [weights]
    (gradients,) = for_the_group(
        "nll_loss_backward.default", given, *batches, *settings, counts, shared=shared
    )
    for at in range(CLIENTS):
        own = scores[at].clone().requires_grad_()
        loss = torch.nn.functional.nll_loss(
            own, labels[at], weights, ignore_index=IGNORED, reduction=reduction
        )
        loss.backward(given.expand(losses.shape)[at])
        torch.testing.assert_close((losses[at], gradients[at]), (loss, own.grad), equal_nan=True)


@pytest.mark.parametrize("label", [-1, CLASSES, 2**40])
def test_a_label_outside_the_classes_is_refused(label, batches):
    batches[1][2, 3], ones = label, torch.ones(CLIENTS)
    with pytest.raises(InvalidValueError, match="out of range"):
        for_the_group("nll_loss_forward.default", *batches, None, 1, IGNORED)
    with pytest.raises(InvalidValueError, match="out of range"):
        for_the_group("nll_loss_backward.default", ones, *batches, None, 1, IGNORED, ones)


def test_labels_must_match_each_clients_own_rows(batches):
    scores, labels = batches
    with pytest.raises(ValueError, match="do not agree"):
        for_the_group("nll_loss_forward.default", scores, labels.T, None, 1, IGNORED)


@pytest.mark.parametrize("dtype", ["bool", "uint32", "float32"])
@pytest.mark.parametrize("row", [(), (0,), (3,), (2, 2)], ids=repr)
def test_a_groups_rows_are_read_as_numpy_reads_them(row, dtype):
    engine = TorchEngine(devices.named("CPU:0", True), stays_on_device=False)
    table = np.random.default_rng(0).integers(3, size=(5, *row)).astype(dtype)
    for rows in (np.int32([[1, 2, 2], [4, 0, 3]]), np.zeros((2, 0), np.int64)):
        taken = engine.fetch(engine.take(engine.place(table), rows))
        np.testing.assert_array_equal(taken, table[rows], strict=True)
