"""Finds, at a worker, which of the site's rows the sums of a program would single out."""

from collections.abc import Iterator, Mapping, Sequence

import attrs
import numpy as np

from fedra.stats.programs.base import Description
from fedra.stats.programs.counts import Completeness, Frequencies, GridCounts
from fedra.stats.programs.expressions import Expression
from fedra.stats.programs.levels import LevelSketch
from fedra.stats.programs.linear_models import GlmFit, GlmStep
from fedra.stats.programs.moments import Moments, Products
from fedra.stats.programs.risk_sets import CoxStep, LogRank

Arguments = Mapping[str, np.ndarray]

# The programs that have a rule here. The others give single rows' values.
CHECKABLE = (
    *(Completeness, LevelSketch, Frequencies, Moments, GridCounts),
    *(LogRank, Products, GlmStep, GlmFit, CoxStep),
)


@attrs.frozen(kw_only=True)
class Exposure:
    """What a site's thresholds need to know about one call.

    Attributes:
        tables: Each has a key for each row. The rows with equal keys are a cell, which has a count
            or a sum of its own.
        variables: Each has a number for each row, of which sums and products leave.
        parts: What the variables are made of. A large part could hide one that picks out a row.
        parameters: How many a model has.
        weights: Each has the weights of the rows in some of the sums.
        used: A mask of the rows that the statistic is about, if those are not all.
    """

    tables: Sequence[np.ndarray] = ()
    variables: Sequence[np.ndarray] = ()
    parts: Sequence[np.ndarray] = ()
    parameters: int = 0
    weights: Sequence[np.ndarray] = ()
    used: np.ndarray | None = None


@np.errstate(all="ignore")
def exposure_of(description: Description, rows: np.ndarray, arguments: Arguments) -> Exposure:
    match description:
        case Completeness():
            return Exposure(used=rows)
        case LevelSketch():
            return Exposure(tables=[rows])
        case Frequencies():
            return Exposure(tables=[_codes(rows)])
        case Moments():
            groups, values = _codes(rows[:, 1:]), rows[:, 0]
            return Exposure(tables=[groups, np.column_stack([groups, _marks(values)])])
        case GridCounts():
            slots = np.searchsorted(arguments["times"], rows[:, 0])
            has_event = (rows[:, 1] == 1) & (slots < description.points)
            steps = np.column_stack([_codes(rows[:, 2:]), slots, has_event])
            return Exposure(tables=[steps, *_invalid_follow_up(rows[:, 0], rows[:, 1])])
        case LogRank():
            groups = np.column_stack([_codes(rows[:, 2:]), rows[:, 1] == 1])
            return Exposure(tables=[groups, *_invalid_follow_up(rows[:, 0], rows[:, 1])])
        case Products():
            model = _of_model(rows, description.design.columns, [description.weight])
            return attrs.evolve(model, weights=[description.weight.values_in(rows)])
        case GlmStep() | GlmFit():
            return _of_linear_model(description, rows, arguments)
        case CoxStep():
            return _of_cox_model(description, rows, arguments)
    raise NotImplementedError(f"There is no rule for what {type(description).__name__} exposes.")


def _of_linear_model(program: GlmStep | GlmFit, rows: np.ndarray, given: Arguments) -> Exposure:
    model = program.model
    others = [model.outcome, model.offset, model.weights, model.frequencies]
    exposure = _of_model(rows, model.design.columns, others)
    *design, y, offset, weights, frequencies = exposure.variables
    z = (np.column_stack(design) - given["centre"]) @ given["transform"] + given["shift"]
    linear, prior = z @ given["coefficients"] + offset, weights * frequencies
    variances = {
        "gaussian": np.ones_like(y),
        "binomial": 1 / (2 + 2 * np.cosh(linear)),
        "poisson": np.exp(linear - linear.max(initial=-np.inf)),
    }[model.family]
    invalid = {"gaussian": [], "binomial": [(y < 0) | (y > 1)], "poisson": [y < 0]}[model.family]
    return attrs.evolve(
        exposure,
        tables=[*exposure.tables, *invalid, weights < 0, weights > 0],
        weights=[prior, prior * variances],
    )


def _of_cox_model(program: CoxStep, rows: np.ndarray, given: Arguments) -> Exposure:
    exposure = _of_model(rows, program.design.columns, [program.event, program.duration])
    *design, events, durations = exposure.variables
    linear = np.column_stack(design) @ given["transform"] @ given["coefficients"]
    return attrs.evolve(
        exposure,
        tables=[*exposure.tables, events == 1, *_invalid_follow_up(durations, events)],
        variables=[*design, events],
        weights=[np.exp(linear - linear.max(initial=-np.inf))],
    )


def _of_model(
    rows: np.ndarray, design: Sequence[Expression], others: Sequence[Expression]
) -> Exposure:
    expressions = [*design, *others]
    variables = [each.values_in(rows) for each in expressions]
    inner = dict.fromkeys(part for each in expressions for part in _parts_of(each))
    parts = [each.values_in(rows) for each in inner if each not in expressions]
    tables = [*map(_marks, variables + parts), *(~np.isfinite(each) for each in variables)]
    return Exposure(tables=tables, variables=variables, parts=parts, parameters=len(design))


def _parts_of(expression: Expression) -> Iterator[Expression]:
    """A bare column is left out where it is only transformed, as one with outliers often is."""
    is_added = expression.operation in ("add", "subtract")
    for operand in expression.operands:
        if operand.operands or (is_added and operand.operation == "column"):
            yield operand
        yield from _parts_of(operand)


def _codes(columns: np.ndarray) -> np.ndarray:
    return columns.astype(np.int64)


def _marks(values: np.ndarray) -> np.ndarray:
    """For a column that mostly has one value, where it has another. Its sum is that of those."""
    if not len(values):
        return values
    middle = np.partition(values, len(values) // 2)[len(values) // 2]
    is_other = values != middle
    return is_other if 2 * is_other.sum() <= len(values) else np.zeros(len(values), bool)


def _invalid_follow_up(durations: np.ndarray, events: np.ndarray) -> list[np.ndarray]:
    return [~(np.isfinite(durations) & (durations >= 0)), (events != 0) & (events != 1)]
