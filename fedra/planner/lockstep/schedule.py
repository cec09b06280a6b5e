"""Chooses the way in which each client of a shard is run, on a driver or a worker.

Every choice follows only from shapes, so that a seeded run repeats bit for bit.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from fedra.planner.accumulators import RUN_LENGTH
from fedra.planner.lockstep.plans import LockstepPlan, Variant, Weight, may_pay_alone
from fedra.planner.lockstep.weights import why_not_factor
from fedra.planner.stages import ClientStage
from fedra.values import arrays
from fedra.values.columns import Column, Nested, Records, Reshaped, Sliced, Stacked, longest_batch
from fedra.values.digests import digest_of

# A smaller group costs more than it saves.
LEAST_GROUP = 8
# Clients go in groups only if this many fit in one, and if that takes this share of them.
_LEAST_ROOM, _LEAST_SHARE = 4, 1 / 8
# Beyond this many shapes of group, a library's kernels for fixed shapes do not pay.
_FEW_SHAPES = 4
# Each unrolled step has a product with each earlier one, and each op takes time to compile.
_MOST_UNROLLED_STEPS, _MOST_UNROLLED_OPS = 6, 800
# Each also takes a pass over the sum of a factored weight, which should stay in the cache.
_MOST_UNROLLED_ENTRIES = 2**18
# Up to this many clients, it is worth a quick look at whether enough have the same number of rows.
_FEW_CLIENTS = 256
# With fewer steps in a shard, compiling groups of a fixed size takes longer than they could save.
_LEAST_FIXED_STEPS = 256


class Limits(NamedTuple):
    """What is worth doing with a library on a device.

    Attributes:
        group_bytes: About how much memory a group's tensors should take.
        least_steps: The fewest steps in a shard that are worth compiling a stage of groups for.
        factors_alone: Whether a client that is in no group may have factors, which add small ops.
        op_bytes: The size of an op's result beyond which little is saved by calling it less often.
    """

    group_bytes: int
    least_steps: int = 0
    factors_alone: bool = True
    op_bytes: float = math.inf
    most_in_group: int = 4096

    def has_room_for(self, plan: LockstepPlan) -> bool:
        """Whether clients' own tensors are small enough. Large ones are quicker one at a time."""
        return 64 * plan.memory.fixed <= self.group_bytes

    def largest_batch_for(self, plan: LockstepPlan) -> float:
        """The most rows in a batch for which groups pay.

        A group saves calls of small ops, and passes over large shared weights. But its own tensors
        leave the cache sooner than one client's do.
        """
        memory = plan.memory
        if not (memory.per_row_and_op and memory.per_batch_row):
            return math.inf
        return max(self.op_bytes / memory.per_row_and_op, memory.shared / memory.per_batch_row)

    def least_steps_for(self, stage: ClientStage) -> int:
        """The fewest steps that a shard of a stage must have for its clients to go in groups."""
        return 0 if _has_large_matrix(stage) else self.least_steps


class Part(NamedTuple):
    """Some clients, by their positions, and the variant of the stage that runs them.

    Attributes:
        variant: None for the original stage.
        sizes: For groups, how many of the positions each takes in turn.
        has_few_shapes: Whether the groups have tensors of only a few shapes.
    """

    variant: Variant | None
    positions: np.ndarray
    sizes: np.ndarray | None = None
    has_few_shapes: bool = False


Planner = Callable[[Variant], LockstepPlan | None]


def parts_of(stage: ClientStage, records: Records, plan_for: Planner, limits: Limits) -> list[Part]:
    """Divides a shard into groups, clients that go alone with factors, and the rest."""
    parts, left = [], np.arange(records.count)
    if not _is_readable(records):
        return [Part(None, left)]
    may_group = records.count >= LEAST_GROUP and _steps_in(records) >= limits.least_steps_for(stage)
    if may_group and (part := _in_groups(records, plan_for, limits)):
        parts, left = [part], np.delete(left, part.positions)
    may_go_alone = limits.factors_alone and len(left) and _may_pay_alone(stage, plan_for)
    if may_go_alone and (part := _alone(records.take(left), plan_for)):
        parts.append(part._replace(positions=left[part.positions]))
        left = np.delete(left, part.positions)
    return [*parts, Part(None, left)] if len(left) or not parts else parts


def shapes_of(records: Records) -> Hashable:
    """All that the parts of a shard depend on, beside the stage and the limits."""
    return records.count, longest_batch(records), digest_of(*_all_lengths(records))


def order_for_fixed_groups(records: Records, size: int) -> np.ndarray | None:
    """An order in which most runs of `size` clients have the same shapes, if that would pay.

    It is for a backend whose groups have a fixed size, and make short clients wait for long ones.
    """
    is_many = LEAST_GROUP <= size <= records.count and _steps_in(records) >= _LEAST_FIXED_STEPS
    if not is_many or not all(isinstance(column, Stacked | Nested) for column in records.columns):
        return None
    kinds = _kinds(records)
    mixed_groups = len(np.unique(kinds)) - 1
    return np.argsort(kinds, kind="stable") if 4 * mixed_groups * size <= records.count else None


def _in_groups(records: Records, plan_for: Planner, limits: Limits) -> Part | None:
    if records.count <= _FEW_CLIENTS and _most_of_one_size(records) < LEAST_GROUP:
        return None
    _, firsts, kinds, counts = np.unique(_kinds(records), True, True, True)
    common = np.flatnonzero(counts >= LEAST_GROUP)
    examples, counts = records.take(firsts[common]), counts[common]
    batch, rows = _largest_batch(examples), _rows_of(examples)
    plan = _plan_for_rows(batch, np.repeat(rows, counts), plan_for, is_for_groups=True)
    if plan is None or not limits.has_room_for(plan) or batch > limits.largest_batch_for(plan):
        return None
    # A group's values are added up in single precision.
    most = min(RUN_LENGTH, limits.most_in_group) if plan.has_doubts else limits.most_in_group
    costs = np.maximum(plan.bytes_for(batch, rows), 1)
    room = np.minimum(limits.group_bytes // costs, most)
    chosen = np.flatnonzero(_suits(plan, examples, batch, rows) & (room >= _LEAST_ROOM))
    groups: list[np.ndarray] = []
    shapes = 0
    for at in chosen:
        alike = np.array_split(
            np.flatnonzero(kinds == common[at]), math.ceil(counts[at] / room[at])
        )
        groups, shapes = groups + alike, shapes + len(set(map(len, alike)))
    sizes = np.array(list(map(len, groups)))
    if sizes.sum() < _LEAST_SHARE * records.count:
        return None
    plan = _unrolled(plan, examples.take(chosen), plan_for) or plan
    return Part(plan.variant, np.concatenate(groups), sizes, shapes <= _FEW_SHAPES)


def _unrolled(plan: LockstepPlan, records: Records, plan_for: Planner) -> LockstepPlan | None:
    """The same plan without loops, if all of some clients' sequences have one small length."""
    lengths = {n for x in records.columns if isinstance(x, Nested) for n in x.lengths.tolist()}
    most = min(_MOST_UNROLLED_STEPS, max(1, _MOST_UNROLLED_OPS // max(1, plan.ops_in_loops)))
    largest = max((weight.entries for weight in _factored_in(plan)), default=math.inf)
    if largest > _MOST_UNROLLED_ENTRIES or len(lengths) != 1 or not 0 < max(lengths) <= most:
        return None
    formed = frozenset(number for number, weight in enumerate(plan.weights) if weight.why_formed)
    return plan_for(plan.variant._replace(formed=formed, unrolled=lengths.pop()))


def _may_pay_alone(stage: ClientStage, plan_for: Planner) -> bool:
    """Whether factors would pay for some client that is in no group, whatever the shard holds."""
    survey = plan_for(Variant(is_for_groups=False)) if _has_large_matrix(stage) else None
    return survey is not None and any(weight.pays_alone for weight in _factored_in(survey))


def _alone(records: Records, plan_for: Planner) -> Part | None:
    batch, rows = _largest_batch(records), _rows_of(records)
    plan = _plan_for_rows(batch, rows, plan_for, is_for_groups=False)
    if plan is None or not _factored_in(plan):
        return None
    positions = np.flatnonzero(_suits(plan, records, batch, rows))
    return Part(plan.variant, positions) if len(positions) else None


def _plan_for_rows(
    batch: int, rows: np.ndarray, plan_for: Planner, is_for_groups: bool
) -> LockstepPlan | None:
    """The plan with factors for each weight for which they pay at the median client."""
    survey = plan_for(Variant(is_for_groups)) if len(rows) else None
    if survey is None:
        return None
    formed = frozenset(
        number
        for number, weight in enumerate(survey.weights)
        if weight.why_formed is None
        and not (weight.pays_for(batch, np.median(rows)) and (is_for_groups or weight.pays_alone))
    )
    return plan_for(Variant(is_for_groups, formed))


def _factored_in(plan: LockstepPlan) -> list[Weight]:
    return [weight for weight in plan.weights if weight.why_formed is None]


def _suits(plan: LockstepPlan, records: Records, batch: int, rows: np.ndarray) -> np.ndarray:
    """For each client, whether a plan is right, and pays for each table and the largest weight."""
    weights = sorted(_factored_in(plan), key=lambda weight: weight.entries)
    pays = np.ones(records.count, bool)
    for weight in (x for x in weights if x.lookups or x is weights[-1]):
        pays &= weight.pays_for(batch, rows)
    return pays if plan.takes_one_row else pays & ~_has_one_row(records)


def _has_large_matrix(stage: ClientStage) -> bool:
    """Whether to make a plan even for a few steps. That takes as long as many small ones do."""
    matrices = (type_ for type_ in stage.trained if why_not_factor(type_) is None)
    return any(map(may_pay_alone, matrices))


def _is_readable(records: Records) -> bool:
    """Whether the tensors in each column differ at most in their number of rows."""
    return all(
        _is_readable(column.elements)
        if isinstance(column, Nested)
        else type(column) is not Reshaped
        for column in records.columns
    )


def _steps_in(records: Records) -> int:
    lengths = (column.lengths.sum() for column in records.columns if isinstance(column, Nested))
    return max(lengths, default=records.count)


def _rows_of(records: Records) -> np.ndarray:
    """For each client, the number of rows in its longest sequence of batches."""
    rows = np.zeros(records.count, np.int64)
    for column in (column for column in records.columns if isinstance(column, Nested)):
        rows = np.maximum(rows, _sums_by_client(column, _batch_sizes(column)))
    return rows


def _largest_batch(records: Records) -> int:
    """The most rows in any of some clients' batches, or in a tensor whose length varies."""
    nested = (column for column in records.columns if isinstance(column, Nested))
    return max([longest_batch(records), *(int(_batch_sizes(x).max(initial=0)) for x in nested)])


def _batch_sizes(column: Nested) -> np.ndarray:
    if lengths := _lengths_in(column):
        return lengths[0]
    stacks = (each.data for each in column.elements.columns if isinstance(each, Stacked))
    return np.full(column.lengths.sum(), next((x.shape[1] for x in stacks if x.ndim > 1), 1))


def _most_of_one_size(records: Records) -> int:
    return np.unique(_rows_of(records), return_counts=True)[1].max()


def _has_one_row(records: Records) -> np.ndarray:
    found = np.zeros(records.count, bool)
    for column in records.columns:
        if isinstance(column, Sliced):
            found |= column.lengths == 1
        elif isinstance(column, Nested):
            for lengths in _lengths_in(column):
                found |= _sums_by_client(column, lengths == 1) > 0
    return found


def _all_lengths(records: Records) -> Iterator[np.ndarray]:
    for column in (column for column in records.columns if not isinstance(column, Stacked)):
        yield column.lengths
        if isinstance(column, Nested):
            yield from _all_lengths(_elements_of(column))


def _elements_of(column: Nested) -> Records:
    return column.elements.take(arrays.ranges(column.starts, column.lengths))


def _lengths_in(column: Nested) -> list[np.ndarray]:
    """The number of rows in each of the clients' elements, for each tensor in which that varies."""
    return [each.lengths for each in _elements_of(column).columns if isinstance(each, Sliced)]


def _sums_by_client(column: Nested, numbers: np.ndarray) -> np.ndarray:
    return np.diff(arrays.offsets_of(numbers)[arrays.offsets_of(column.lengths)])


def _kinds(records: Records) -> np.ndarray:
    """A number for each record. Those with the same number have the same shapes throughout."""
    varying = [_column_kinds(c) for c in records.columns if not isinstance(c, Stacked)]
    if not varying:
        return np.zeros(records.count, np.int64)
    return _row_numbers(np.stack(varying, axis=1))


def _column_kinds(column: Column) -> np.ndarray:
    assert not isinstance(column, Stacked)
    if not isinstance(column, Nested):
        return column.lengths
    kinds, lengths = np.zeros(len(column.starts), np.int64), column.lengths
    for length in np.unique(lengths[lengths > 0]).tolist():
        chosen = np.flatnonzero(lengths == length)
        elements = column.elements.take((column.starts[chosen, None] + np.arange(length)).ravel())
        kinds[chosen] = kinds.max() + 1 + _row_numbers(_kinds(elements).reshape(-1, length))
    return kinds


def _row_numbers(matrix: np.ndarray) -> np.ndarray:
    """Numbers the distinct rows of a matrix."""
    if (matrix == matrix[:1]).all():
        return np.zeros(len(matrix), np.int64)
    if (matrix == matrix[:, :1]).all():
        return np.unique(matrix[:, 0], return_inverse=True)[1]
    return np.unique(matrix, axis=0, return_inverse=True)[1].reshape(-1)
