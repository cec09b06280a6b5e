"""The rules that a worker holds a driver to in a secure sum."""

import numpy as np
import pytest

from fedra.data.site_functions.secure_steps import Mask, Share, Unmask
from fedra.errors import RefusedError
from fedra.executors.secure import masks
from fedra.executors.secure.participant import Participant
from fedra.types import to_type

MASK = Mask(to_type("<int64[3]>"), (0,))


class Group:
    def __init__(self, count=5):
        self.members = [Participant(2) for _ in range(count)]
        self.first = self.members[0]
        self.keys = np.stack([member.public_keys for member in self.members])

    def share(self, threshold=3):
        sent = [member.take(Share(), [self.keys, threshold])[0] for member in self.members]
        return np.stack(sent, axis=1)

    def mask(self):
        for member, envelopes in zip(self.members, self.share(), strict=True):
            member.take(MASK, [envelopes, np.arange(3)])
        return self


def test_a_worker_answers_once_so_never_with_both_kinds_of_share():
    worker = Group().mask().first
    worker.take(Unmask(), [np.array([1, 1, 1, 1, 1], bool)])
    with pytest.raises(RefusedError, match="once"):
        worker.take(Unmask(), [np.array([1, 0, 1, 1, 1], bool)])


def test_a_worker_masks_one_vector():
    group = Group()
    envelopes = group.share()[0]
    group.first.take(MASK, [envelopes, np.arange(3)])
    with pytest.raises(RefusedError, match="once"):
        group.first.take(MASK, [envelopes, np.zeros(3, np.int64)])


@pytest.mark.parametrize("survivors", [[1, 1, 0, 0, 0], [0, 1, 1, 1, 1], [1, 1, 1]])
def test_no_shares_for_too_few_survivors_nor_after_a_refusal(survivors):
    worker = Group().mask().first
    with pytest.raises(RefusedError, match="must survive"):
        worker.take(Unmask(), [np.array(survivors, bool)])
    with pytest.raises(RefusedError, match="once"):
        worker.take(Unmask(), [np.ones(5, bool)])


@pytest.mark.parametrize(("count", "threshold"), [(4, 2), (5, 2), (5, 6), (1, 1), (129, 100)])
def test_the_threshold_is_a_majority(count, threshold):
    with pytest.raises(RefusedError, match=r"majority|up to 128"):
        Group(count).share(threshold)


@pytest.mark.parametrize("rows", [[0, 1, 1], [1, 2, 3], [0, 0, 1]])
def test_keys_differ_and_include_its_own(rows):
    group = Group()
    with pytest.raises(RefusedError, match="keys"):
        group.first.take(Share(), [group.keys[rows], 2])


@pytest.mark.parametrize("swap", [lambda e: e[1], lambda e: e[:, 0], lambda e: e[0] ^ 1])
def test_envelopes_cannot_be_redirected_reflected_or_changed(swap):
    group = Group()
    with pytest.raises(RefusedError, match="envelopes"):
        group.first.take(MASK, [swap(group.share()), np.arange(3)])


def test_a_mask_is_the_chacha20_stream():
    vector = np.zeros(70_000, np.uint64)
    masks._add_stream(vector, bytes(32), subtract=False)
    assert vector[:2].tobytes().hex() == "76b8e0ada0f13d90405d6ae55386bd28"  # RFC 8439, A.1.
    assert len(np.unique(vector)) == len(vector)
