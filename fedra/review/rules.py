"""What each kind of op does to flows, whichever format it comes in.

A rule raises one of `MISFITS` if it lacks a shape that it needs, or if a graph is malformed. The
op then counts as `unfollowed`.
"""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fedra.review.flows import MOST_AXES, ROWS, Flow, Shape, Size, Trait, count_of, mixed

MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
# A table with more cells than this is taken to be fine enough to tell rows apart.
FEW_CELLS = 64
_LARGEST_SIZE = 2**62


def unfollowed(*operands: Flow) -> Flow:
    """The result of an op that may do anything with its operands."""
    is_lost = any(x.is_by_row for x in operands)
    return mixed(*operands).having(Trait.UNFOLLOWED, is_lost).without(Trait.ONE_ROW)


def constant(value: np.ndarray) -> Flow:
    is_sizes = value.dtype.kind in "iu" and value.size <= MOST_AXES
    entries = tuple(value.reshape(-1).tolist()) if is_sizes else None
    return Flow(entries=entries).shaped(value.shape)


def shape_of(x: Flow) -> Shape:
    if x.shape is None:
        raise ValueError("The shape is not known.")
    return x.shape


def sizes_of(x: Flow) -> Flow:
    """The shape of `x` as a vector. It usually tells only how many rows there are."""
    if x.shape is None:
        return mixed(x, shape=[None]).without(Trait.POSITION | Trait.ONE_ROW)
    if None in x.shape or (x.has_row_axis and Trait.FILTERED in x.traits):
        told = x.without(Trait.POSITION | Trait.ONE_ROW)
    else:
        told = Flow(counted=x.counted if x.has_row_axis else 0)
    return mixed(told, shape=[len(x.shape)])._replace(entries=x.shape)


def size_of(x: Flow, axis: int) -> Flow:
    size = shape_of(x)[axis]
    return sizes_of(x.shaped([size])).shaped(())


def like(x: Flow, *others: Flow) -> Flow:
    """A value that takes only its shape from `x`."""
    return mixed(sizes_of(x), *others, shape=x.shape)


def positions(count: Size, *operands: Flow) -> Flow:
    return mixed(*operands, shape=[count]).having(Trait.POSITION, count == ROWS)


def elementwise(*operands: Flow) -> Flow:
    # An operand of unknown shape has no rows, or is marked as unfollowed already.
    shapes = [x.shape for x in operands if x.shape is not None]
    if len(shapes) < len(operands) and not any(x.has_row_axis for x in operands):
        return mixed(*operands)
    aligned = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    shape = tuple(map(_broadcast_size, aligned))[::-1]
    result = mixed(*operands, shape=shape)
    if ROWS not in shape:
        weights = (x.weight for x in operands if x.shape == shape and x.weight is not None)
        return result._replace(weight=next(weights, None))
    for x in operands:
        for own, size in zip(reversed(x.shape or ()), reversed(shape), strict=False):
            if size == ROWS:
                result = result.having(_weights_for_rows(x, own))
    return result


def arithmetic(function: Callable[[int, int], int], a: Flow, b: Flow) -> Flow:
    """An elementwise op that graphs also apply to sizes."""
    result = elementwise(a, b)
    if function is operator.sub and a.holds_rows and not b.is_by_row:
        # Code subtracts the greatest value from all rows so that an exponential cannot overflow.
        result = elementwise(a, b.without(Trait.EXTREME))
    if function in (operator.add, operator.sub):
        result = _accumulated(result, a, b)
    if function in (min, max):
        result = clipped(a, b)
    if not a.entries or not b.entries:
        return result
    length = max(len(a.entries), len(b.entries))
    pairs = zip(itertools.cycle(a.entries), itertools.cycle(b.entries))
    entries = (_calculated(function, *pair) for pair in itertools.islice(pairs, length))
    return result._replace(entries=tuple(entries))


def hashed(*operands: Flow) -> Flow:
    """Random draws, such as those of dropout, start as hashes of positions."""
    return elementwise(*operands).without(Trait.POSITION)


def chosen(condition: Flow, *branches: Flow) -> Flow:
    """A row that only decides whether to update a loop's state does not end up in that state."""
    is_update = all(Trait.CARRIED in branch.traits for branch in branches)
    return elementwise(condition.without(Trait.ONE_ROW, is_update), *branches)


def clipped(*operands: Flow) -> Flow:
    """The least or the greatest of some values, entry by entry."""
    result = elementwise(*operands).having(Trait.STEERED, _has_threshold(operands))
    running = _accumulated(result, *operands)
    return running.having(Trait.EXTREME, running != result)


def compared(a: Flow, b: Flow, *, is_equality: bool = False) -> Flow:
    result = elementwise(a, b).having(Trait.STEERED, _has_threshold([a, b]))
    for x, other in ((a, b), (b, a)):
        if other.is_by_row:
            continue
        # Comparing each row with several values gives each of those values a cell.
        before, after = (count_of(n for n in y.shape or () if n != ROWS) for y in (x, result))
        cells = after // before if before and after else 1
        if Trait.POSITION in x.traits:
            result = result.having(Trait.SLOTS if cells > 1 else Trait.PICKED)
        elif is_equality and x.holds_rows and cells > 1:
            result = result._replace(cells=max(result.cells, cells))
    return result.without(Trait.POSITION)


def bucketed(edges: Flow, x: Flow) -> Flow:
    """The place of each entry of `x` among some sorted edges."""
    result = mixed(edges, x, shape=shape_of(x)).having(Trait.STEERED, _has_threshold([edges, x]))
    return result.having(Trait.PICKED, edges.holds_rows and not x.is_by_row)


def one_hot(index: Flow, count: Flow, axis: int = -1) -> Flow:
    cells = Flow(shape=(count.number,))
    result = compared(expanded(index, -1), cells, is_equality=True)
    return mixed(result, count, shape=_inserted(shape_of(index), axis, count.number))


def reduced(
    x: Flow, axes: Iterable[Any] | None = None, keeps: Any = False, *, is_extreme: bool = False
) -> Flow:
    """A sum or the like over some axes, or over all."""
    if x.shape is None and axes is None:
        return mixed(x, shape=None if keeps else ())
    shape = shape_of(x)
    gone = set(range(len(shape)) if axes is None else (_axis(shape, axis) for axis in axes))
    sizes = [1 if at in gone else size for at, size in enumerate(shape) if keeps or at not in gone]
    is_over_rows = any(shape[axis] == ROWS for axis in gone)
    result = mixed(x, shape=sizes).without(Trait.POSITION, is_over_rows)
    return result.having(Trait.EXTREME, is_extreme and is_over_rows)


def running(x: Flow, axis: int) -> Flow:
    """A cumulative sum. One of anything but data numbers the rows."""
    is_numbering = shape_of(x)[axis] == ROWS and Trait.DATA not in x.traits
    return mixed(x, shape=x.shape).having(Trait.POSITION, is_numbering)


def ranked(x: Flow, axis: int) -> Flow:
    """The positions that would sort `x`."""
    return mixed(x, shape=x.shape).having(Trait.POSITION, shape_of(x)[axis] == ROWS)


def largest(x: Flow, count: Size, axis: int) -> Flow:
    """The greatest few entries along an axis."""
    is_over_rows = shape_of(x)[axis] == ROWS and count != ROWS
    return mixed(x, shape=_replaced(shape_of(x), axis, [count])).having(Trait.EXTREME, is_over_rows)


def product(a: Flow, b: Flow) -> Flow:
    """The product of two matrices, or of stacks of them."""
    (*left, height, inner), (*right, other_inner, width) = shape_of(a), shape_of(b)
    stack = shape_of(elementwise(Flow().shaped(left), Flow().shaped(right)))
    result = mixed(a, b, shape=(*stack, height, width))
    if ROWS in (inner, other_inner):
        by_position = _weights_for_rows(a, inner) | _weights_for_rows(b, other_inner)
        return result.having(by_position).without(Trait.POSITION)
    return _through_weights(result, a, b)


def row_by_row(x: Flow, *weights: Flow, shape: Iterable[Size] | None = None) -> Flow:
    """An op, such as a convolution, that treats each entry of the first axis by itself."""
    first, *rest = shape_of(x)
    if ROWS in rest:
        return unfollowed(x, *weights)
    sizes = [None] * len(rest) if shape is None else shape
    return _through_weights(mixed(x, *weights, shape=(first, *sizes)), *weights)


def reshaped(x: Flow, target: Sequence[Size]) -> Flow:
    """`x` in a shape that may have one -1."""
    fixed = count_of(size for size in target if size != -1)
    if not x.has_row_axis:
        total = count_of(x.shape)
        missing = total // fixed if total is not None and fixed else None
        return x.shaped(missing if size == -1 else size for size in target)
    if ROWS in target:
        return x.shaped(None if size == -1 else size for size in target)
    open_ = next((target.index(size) for size in (-1, None) if size in target), None)
    if open_ is None:
        return x.shaped(target).having(Trait.SLOTS)
    # If one line of the result spans several rows, then a sum over the lines keeps those apart.
    width = count_of(size for size in shape_of(x) if size != ROWS)
    spans_rows = width and fixed and fixed > width and Trait.MODEL not in x.traits
    return x.shaped(_replaced(target, open_, [ROWS])).having(Trait.SLOTS, spans_rows)


def expanded(x: Flow, axis: int) -> Flow:
    return x.shaped(_inserted(shape_of(x), axis, 1))


def squeezed(x: Flow, axes: Iterable[int]) -> Flow:
    shape = shape_of(x)
    gone = {_axis(shape, axis) for axis in axes}
    result = x.shaped(size for axis, size in enumerate(shape) if axis not in gone)
    return result.having(Trait.PICKED, any(shape[axis] == ROWS for axis in gone))


def permuted(x: Flow, axes: Iterable[Any]) -> Flow:
    return x.shaped([shape_of(x)[axis] for axis in axes])._replace(entries=None)


def swapped(x: Flow, first: int = -1, second: int = -2) -> Flow:
    axes = list(range(len(shape_of(x))))
    axes[first], axes[second] = axes[second], axes[first]
    return permuted(x, axes)


def resized(x: Flow, *others: Flow) -> Flow:
    """`x` padded or repeated."""
    return mixed(x, *others, shape=[ROWS if size == ROWS else None for size in shape_of(x)])


def joined(parts: Sequence[Flow], axis: int) -> Flow:
    sizes = [shape_of(part)[axis] for part in parts]
    known = [size for size in sizes if isinstance(size, int)]
    total = ROWS if ROWS in sizes else sum(known) if len(known) == len(sizes) else None
    rest = elementwise(*(x.shaped(_replaced(shape_of(x), axis, [1])) for x in parts))
    result = mixed(rest, shape=_replaced(shape_of(rest), axis, [total]))
    if result.shape != (total,) or not isinstance(total, int) or total > MOST_AXES:
        return result
    lists = (x.entries or [None] * size for x, size in zip(parts, known, strict=True))
    return result._replace(entries=tuple(itertools.chain(*lists)))


def stacked(parts: Sequence[Flow], axis: int) -> Flow:
    return joined([expanded(part, axis) for part in parts], axis)


def sliced(x: Flow, axis: int, start: Any, stop: Any, step: Any = 1) -> Flow:
    """A range along an axis. A bound is a number, a flow, or None."""
    computed = [bound for bound in (start, stop, step) if isinstance(bound, Flow)]
    first, last, stride = (_bound(bound) for bound in (start, stop, step))
    shape, result = shape_of(x), mixed(x, *computed)
    size, is_fixed = shape[axis], not any(isinstance(n, str) for n in (first, last, stride))
    if size != ROWS:
        kept = slice(first, last, stride)
        length = len(range(size)[kept]) if is_fixed and isinstance(size, int) else None
        entries = x.entries[kept] if is_fixed and x.entries and len(shape) == 1 else None
        return result.shaped(_replaced(shape, axis, [length]))._replace(entries=entries)
    if is_fixed:
        # The range is short if it is the same however many rows there are.
        lengths = {len(range(count)[first:last:stride]) for count in (2**31, 2**32)}
        is_short = len(lengths) == 1 and last != 0
    else:
        is_short = bool(first) or last != ROWS
    result = result.shaped(shape).having(Trait.PICKED, is_short)
    result = result.having(Trait.FILTERED, any(bound.sources for bound in computed))
    return result.having(Trait.STEERED, any(bound.is_steerable for bound in computed))


def taken(x: Flow, index: Flow, axis: int, shared: int = 0) -> Flow:
    """The entries of `x` along an axis. The index shares its first `shared` axes with `x`."""
    shape, size = shape_of(x), shape_of(x)[axis]
    sizes = _replaced(shape, axis, shape_of(index)[shared:])
    result = mixed(x, index.without(Trait.POSITION), shape=sizes)
    if size == ROWS:
        if not index.has_row_axis:  # Otherwise it only puts the rows in another order.
            # A loop's counter takes each row in turn, as in DP-SGD.
            single = Trait.ONE_ROW if Trait.CARRIED in index.traits else Trait.PICKED
            result = result.having(single if count_of(index.shape) == 1 else Trait.SLOTS)
        return result.having(Trait.STEERED, index.is_steerable)
    if Trait.POSITION in index.traits:
        return result.having(Trait.STEERED if x.is_steerable else Trait.POSITION)
    if index.holds_rows and len(shape) > 1:
        return _through_weights(result, x)
    if index.holds_rows:
        is_fine = not isinstance(size, int) or size > FEW_CELLS
        return result.having(Trait.STEERED, x.is_steerable and is_fine)
    if x.entries and index.entries and len(shape) == 1:
        entries = (x.entries[at] if isinstance(at, int) else None for at in index.entries)
        return result._replace(entries=tuple(entries))
    return result


def indexed(x: Flow, axis: int, index: Any) -> Flow:
    """One entry along an axis. The index is a number or a flow."""
    return taken(x, index if isinstance(index, Flow) else Flow(shape=(), entries=(index,)), axis)


def filtered(x: Flow, mask: Flow) -> Flow:
    """The entries of `x` that a mask for its first axes keeps."""
    shape, depth = shape_of(x), len(shape_of(mask))
    both = elementwise(x.shaped(shape[:depth]), mask)
    sizes = [ROWS if both.has_row_axis else None, *shape[depth:]]
    return mixed(both, shape=sizes).having(Trait.FILTERED)


def scattered(target: Flow, index: Flow, updates: Flow, cells: Size) -> Flow:
    """`target`, with the updates put into the cells that the index names."""
    result = mixed(target, index, updates, shape=target.shape).without(Trait.POSITION)
    result = _accumulated(result, target, mixed(index, updates))
    if not (index.is_by_row or updates.is_by_row):
        return result
    result = result.having(Trait.STEERED, index.is_steerable)
    if cells == ROWS:
        return result
    if Trait.POSITION in index.traits or (updates.has_row_axis and not index.is_by_row):
        return result.having(Trait.SLOTS, not target.has_row_axis)
    if not index.holds_rows or target.has_row_axis:
        return result
    if not isinstance(cells, int):
        return result.having(Trait.UNFOLLOWED)
    return result._replace(cells=max(result.cells, cells))


def _weights_for_rows(x: Flow, size: Size) -> Trait:
    """The leak, if any, in lining up an axis of `x` with the rows."""
    if size in (1, ROWS) or x.traits & (Trait.DATA | Trait.MODEL):
        return Trait.NONE
    if Trait.DRIVER in x.traits:
        return Trait.STEERED
    return Trait.NONE if size is None else Trait.SLOTS


def _through_weights(result: Flow, *operands: Flow) -> Flow:
    is_layer = any(Trait.DRIVER in x.traits and not x.is_by_row for x in operands)
    return result.having(Trait.MODEL, is_layer).without(Trait.POSITION, is_layer)


def _has_threshold(operands: Sequence[Flow]) -> bool:
    """Whether the driver can move what data is tested against. A shifted total is no such test."""
    is_tested = any(x.traits & (Trait.DATA | Trait.POSITION) for x in operands)
    moved = (x for x in operands if x.is_steerable)
    return is_tested and any(x.is_by_row or Trait.DATA not in x.traits for x in moved)


def _accumulated(result: Flow, *operands: Flow) -> Flow:
    """A row that is combined with the state of a loop is then one row among others."""
    has_state = any(x.traits & (Trait.CARRIED | Trait.ONE_ROW) == Trait.CARRIED for x in operands)
    return result.without(Trait.ONE_ROW, has_state)


def _broadcast_size(sizes: Sequence[Size]) -> Size:
    if ROWS in sizes:
        return ROWS
    return next((size for size in sizes if size not in (1, None)), None if None in sizes else 1)


def _calculated(function: Callable[[int, int], int], a: Size, b: Size) -> Size:
    if a is None or b is None:
        return None
    if isinstance(a, str) or isinstance(b, str):
        return ROWS
    if function in (operator.floordiv, operator.mod) and not b:
        return None
    result = function(a, b)
    return result if abs(result) < _LARGEST_SIZE else None


def _bound(bound: Any) -> Any:
    """A bound of a slice as a number, None for an open end, or text if it is not fixed."""
    if not isinstance(bound, Flow):
        return bound
    return "unknown" if bound.number is None else bound.number


def _axis(shape: Sequence[Size], axis: int) -> int:
    return range(len(shape))[axis]


def _replaced(shape: Sequence[Size], axis: int, sizes: Iterable[Size]) -> Shape:
    axis = _axis(shape, axis)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _inserted(shape: Shape, axis: int, size: Size) -> Shape:
    axis = range(len(shape) + 1)[axis]
    return (*shape[:axis], size, *shape[axis:])
