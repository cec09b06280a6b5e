"""Generalized linear models and Cox's model. The driver fits them from the clients' sums."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from fedra import ranges
from fedra.errors import DataError
from fedra.stats import libraries, newton
from fedra.stats.bases import Basis, basis_of
from fedra.stats.cases import Cases, Sums, require_follow_up
from fedra.stats.formulas import INTERCEPT, Formula
from fedra.stats.programs.expressions import Design, Expression, constant, product
from fedra.stats.programs.linear_models import FAMILIES, GlmFit, GlmStep, Model
from fedra.stats.programs.moments import Products
from fedra.stats.programs.risk_sets import CoxStep
from fedra.stats.results import Result, note_on_rows

_RATIOS = {"binomial": "odds ratio", "poisson": "rate ratio"}
_OUTCOMES = {"gaussian": "finite", "binomial": "from 0 to 1", "poisson": "finite and not negative"}
# A term is named for a direction if it has at least this share of the largest term's part in it.
_SHARE_NAMED = 0.05


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Fit(Result):
    """The estimates of a model, under the names that statsmodels has for them."""

    params: Any
    _covariance: Any
    llf: float
    nobs: int
    n_dropped: int
    _heading: str
    _ratio: str | None

    @property
    def bse(self) -> Any:
        return libraries.pandas().Series(np.sqrt(np.diag(self._covariance)), self.params.index)

    @property
    def tvalues(self) -> Any:
        return self.params / self.bse

    @property
    def pvalues(self) -> Any:
        return 2 * libraries.special().ndtr(-abs(self.tvalues))

    @property
    def aliased(self) -> list[str]:
        return list(self.params.index[self.params.isna()])

    def cov_params(self) -> Any:
        return self._covariance.copy()

    def conf_int(self, alpha: float = 0.05) -> Any:
        ranges.PROPER_FRACTION.check("alpha", alpha)
        margins = libraries.special().ndtri(1 - alpha / 2) * self.bse
        return libraries.pandas().DataFrame({0: self.params - margins, 1: self.params + margins})

    def to_pandas(self) -> Any:
        low, high = (column for _, column in self.conf_int().items())
        columns = {"coef": self.params, "std err": self.bse, "z": self.tvalues}
        columns |= {"P>|z|": self.pvalues, "[0.025": low, "0.975]": high}
        if self._ratio:
            logs = {self._ratio: self.params, "ratio 0.025": low, "ratio 0.975": high}
            with np.errstate(over="ignore"):
                columns |= {name: np.exp(values) for name, values in logs.items()}
        return libraries.pandas().DataFrame(columns)

    def _title(self) -> str:
        return self._heading

    def _notes(self) -> list[str]:
        notes = [note_on_rows(self.nobs, self.n_dropped), f"Log-likelihood: {self.llf:.4f}"]
        return [*notes, _note_on_aliased(self.aliased)] if self.aliased else notes


@attrs.frozen(eq=False, repr=False, kw_only=True)
class LinearFit(Fit):
    deviance: float
    pearson_chi2: float
    scale: float
    aic: float
    df_model: int
    df_resid: float
    cov_type: str


@attrs.frozen(eq=False, repr=False, kw_only=True)
class CoxFit(Fit):
    n_events: int

    @property
    def hazard_ratios(self) -> Any:
        return np.exp(self.params)


def glm(
    formula: str,
    data: Any,
    *,
    family: str = "gaussian",
    weights: str | None = None,
    freq_weights: str | None = None,
    offset: str | None = None,
    exposure: str | None = None,
    cov_type: str = "nonrobust",
) -> LinearFit:
    """Fits a generalized linear model, such as `"relapsed ~ age + C(grade)"`.

    As in statsmodels, the result has `params`, `bse`, `tvalues`, `pvalues`, `conf_int()`,
    `cov_params()`, `llf`, `aic`, `deviance`, `pearson_chi2`, `scale`, `df_model`, `df_resid` and
    `nobs`. `n_dropped` counts the rows with missing values. A term that is a combination of earlier
    ones gets NaN and a warning, and is listed in `aliased`. Separation is an error.

    Args:
        family: "gaussian", "binomial" or "poisson", with the identity, logit or log as its link.
        weights: A column of weights by which the rows' variances are divided, such as the numbers
            of trials behind proportions. statsmodels calls them `var_weights`.
        freq_weights: A column that says how many observations each row stands for.
        offset: A column to add to the linear predictor.
        exposure: For "poisson", a column whose logarithm to add.
        cov_type: "HC0" for robust standard errors, by the sandwich estimator.
    """
    _require_options(family, cov_type, exposure)
    parsed = Formula(formula)
    if parsed.outcome is None:
        raise DataError(f"The formula {formula!r} needs an outcome, as in 'y ~ {formula}'.")
    shift = constant(0) if offset is None else parsed.number(offset)
    if exposure is not None:
        shift = Expression("add", (shift, Expression("log", (parsed.number(exposure),))))
    both = [constant(1) if x is None else parsed.number(x) for x in (weights, freq_weights)]
    cases = Cases(data, parsed.columns)
    cases.require_some()
    names, design = parsed.design(cases, has_intercept=parsed.has_intercept)
    basis, design = _basis_for(cases, parsed, names, Products(design, product(both)))
    model = Model(family, design, parsed.outcome, shift, *both)

    def sums_at(coefficients: np.ndarray, program: GlmStep | GlmFit) -> Sums:
        return cases.sums(
            program,
            parsed.columns,
            transform=basis.transform,
            centre=basis.centre,
            shift=basis.centre @ basis.transform,
            coefficients=coefficients,
        )

    def point_at(coefficients: np.ndarray) -> newton.Point:
        return _point_of(sums_at(coefficients, GlmStep(model)))

    first = sums_at(np.zeros(len(design)), GlmStep(model, is_first=True))
    _require_valid_rows(first, family, parsed.outcome_name)
    with _naming_terms(names, basis):
        coefficients = newton.step_at(_point_of(first))
        if family == "gaussian":  # The first step is the answer, and a second removes its rounding.
            point = point_at(coefficients)
            coefficients = coefficients + newton.step_at(point)
        else:
            coefficients, point = newton.maximum(point_at, coefficients)
    sums = sums_at(coefficients, GlmFit(model, is_robust=cov_type == "HC0"))
    measures = _measures_of(sums, family, len(design))
    inverse = np.linalg.inv(point.information)
    is_robust = "score_products" in sums
    covariance = (
        inverse @ sums["score_products"] @ inverse if is_robust else inverse * measures["scale"]
    )
    return LinearFit(
        **_estimates(names, basis, coefficients, covariance),
        **measures,
        nobs=cases.count,
        n_dropped=cases.dropped,
        cov_type=cov_type,
        heading=f"GLM ({family}{', robust errors' * is_robust}): {formula}",
        ratio=_RATIOS.get(family),
    )


def cox(formula: str, data: Any, *, duration: str, event: str) -> CoxFit:
    """Fits Cox's proportional hazards model, such as `"age + treated"`, with Efron's ties.

    Each client is a stratum with a baseline hazard of its own, so that no sum over a risk set has
    to leave it. A term that does not vary within clients therefore cannot be estimated.

    The result has `params`, `bse`, `tvalues`, `pvalues`, `conf_int()`, `cov_params()`, `llf`,
    `nobs`, `n_dropped` and `aliased` as for `glm`, and `hazard_ratios` and `n_events`.

    Args:
        duration: The column of the time until the event, or until the row was censored.
        event: The column that is 1 for an event, and 0 for a censored row.
    """
    parsed = Formula(formula)
    if parsed.outcome is not None:
        raise DataError("The outcome of a Cox model is duration= and event=. Leave out the ~.")
    follow_up = parsed.number(duration), parsed.number(event)
    cases = Cases(data, parsed.columns)
    cases.require_some()
    # The baseline hazard takes the place of the intercept, which comes first.
    (_, *names), design = parsed.design(cases, has_intercept=True)
    design = Design(design.width, design.columns[1:])
    basis, design = _basis_for(cases, parsed, names, Products(design, constant(1), True))
    events = 0

    def point_at(coefficients: np.ndarray) -> newton.Point:
        nonlocal events
        arguments = {"transform": basis.transform, "coefficients": coefficients}
        sums = cases.sums(CoxStep(design, *follow_up), parsed.columns, **arguments)
        require_follow_up(sums, duration, event)
        if not (events := int(sums["events"])):
            raise DataError(f"No row has an event in column {event!r}.")
        return newton.Point(sums["likelihood"], sums["score"], sums["information"])

    with _naming_terms(names, basis):
        coefficients, point = newton.maximum(point_at, np.zeros(len(design)))
    return CoxFit(
        **_estimates(names, basis, coefficients, np.linalg.inv(point.information)),
        llf=float(point.likelihood),
        nobs=cases.count,
        n_dropped=cases.dropped,
        n_events=events,
        heading=f"Cox model (stratified by client, {events:,} events): {formula}",
        ratio="hazard ratio",
    )


def _require_options(family: str, cov_type: str, exposure: str | None) -> None:
    if family not in FAMILIES:
        raise ValueError(f"The family must be one of {', '.join(FAMILIES)}, not {family!r:.80}.")
    if cov_type not in ("nonrobust", "HC0"):
        raise ValueError(f"cov_type must be 'nonrobust' or 'HC0', not {cov_type!r:.80}.")
    if exposure is not None and family != "poisson":
        raise ValueError("An exposure needs the family 'poisson'. Otherwise give an offset.")


def _require_valid_rows(sums: Sums, family: str, outcome: str) -> None:
    if sums["bad_outcomes"]:
        raise DataError(
            f"In a {family} model, {outcome} must be {_OUTCOMES[family]}, but some values are not. "
            "Recode it with encode() or derive(), or filter those rows out."
        )
    if sums["bad_offsets"]:
        raise DataError("An offset must be finite, and an exposure above 0. Filter the others out.")
    if sums["bad_weights"]:
        raise DataError("The weights must not be negative.")


def _basis_for(
    cases: Cases, parsed: Formula, names: Sequence[str], program: Products
) -> tuple[Basis, Design]:
    """The basis of a design, and the design with only the columns that can be estimated."""
    if not names:
        raise DataError("The formula has no term to estimate.")
    basis, design = basis_of(cases, program, parsed.columns, names), program.design
    if not basis.kept:
        within = " within any client, and each client is a stratum" * program.within_clients
        raise DataError(f"No term can be estimated, since none of {list(names)} varies{within}.")
    if aliased := [name for position, name in enumerate(names) if position not in basis.kept]:
        warnings.warn(_note_on_aliased(aliased), stacklevel=3)
    return basis, Design(design.width, tuple(design.columns[position] for position in basis.kept))


def _note_on_aliased(names: Sequence[str]) -> str:
    return (
        f"Left out, as collinear with earlier terms or with the strata: {', '.join(names)}. "
        "The other coefficients are those of the model without them."
    )


def _point_of(sums: Sums) -> newton.Point:
    return newton.Point(-sums["deviance"] / 2, sums["score"], sums["information"])


@contextlib.contextmanager
def _naming_terms(names: Sequence[str], basis: Basis) -> Iterator[None]:
    try:
        yield
    except newton.NoMaximumError as failure:
        # The first term is the intercept if there is one, and it has no spread.
        parts = abs(basis.transform @ failure.direction) * basis.spreads
        least = max(_SHARE_NAMED * parts.max(), 1e-3 * np.linalg.norm(failure.direction))
        named = [names[at] for at, part in zip(basis.kept, parts, strict=True) if part >= least]
        terms = ", ".join(named) or INTERCEPT
        if failure.is_flat:
            raise DataError(f"The data says nothing about {terms}. Leave that out.") from None
        raise DataError(
            f"The model has no finite estimate for {terms}, because of separation: the outcome is "
            "predicted perfectly for some rows. Merge rare levels, or leave that term out."
        ) from None


def _measures_of(sums: Sums, family: str, size: int) -> dict[str, Any]:
    count, deviance, scale = float(sums["frequency"]), float(sums["deviance"]), 1.0
    likelihood = sums["saturated"] - deviance / 2
    if family == "gaussian":
        if count <= size:
            raise DataError("The model has as many terms as rows, so it has no standard errors.")
        scale = deviance / (count - size)
        with np.errstate(divide="ignore"):
            likelihood = sums["saturated"] - count / 2 * (1 + np.log(2 * np.pi * deviance / count))
    return {
        "llf": float(likelihood),
        "aic": float(2 * size - 2 * likelihood),
        "deviance": deviance,
        "pearson_chi2": float(sums["pearson"]),
        "scale": scale,
        "df_model": size - 1,
        "df_resid": count - size,
    }


def _estimates(
    names: Sequence[str], basis: Basis, coefficients: np.ndarray, covariance: np.ndarray
) -> dict[str, Any]:
    """The estimates for the design's own columns, from those for its basis."""
    pandas, kept, transform = libraries.pandas(), [names[at] for at in basis.kept], basis.transform
    frame = pandas.DataFrame(transform @ covariance @ transform.T, kept, kept)
    return {
        "params": pandas.Series(transform @ coefficients, kept).reindex(names),
        "covariance": frame.reindex(index=names, columns=names),
    }
