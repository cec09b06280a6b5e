"""Models equal those that statsmodels and lifelines fit to the pooled rows."""

import lifelines
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
import sympy
from numpy.testing import assert_allclose

import fedra as fd
from fedra.errors import DataError
from fedra.stats import cox, glm

FAMILIES = {
    "gaussian": sm.families.Gaussian,
    "binomial": sm.families.Binomial,
    "poisson": sm.families.Poisson,
}
pytestmark = pytest.mark.filterwarnings("ignore:::lifelines")

FOLLOW_UP = {"duration": "months", "event": "relapsed"}


def reference(formula, frame, family="gaussian", cov_type="nonrobust", **columns):
    arrays = {
        {"weights": "var_weights"}.get(key, key): frame[name] for key, name in columns.items()
    }
    model = smf.glm(formula, frame, family=FAMILIES[family](), **arrays)
    return model.fit(cov_type=cov_type, tol=1e-12, maxiter=30)


def assert_same(fit, expected, tolerance=1e-8):
    names = list(expected.params.index)
    assert sorted(fit.params.index) == sorted(names)
    for statistic in ("params", "bse", "tvalues"):
        assert_allclose(getattr(fit, statistic)[names], getattr(expected, statistic), tolerance)
    assert_allclose(fit.pvalues[names], expected.pvalues, 1e-6, 1e-200)
    assert_allclose(fit.conf_int(0.1).loc[names], expected.conf_int(0.1), 1e-6)


def one_client(**columns):
    return fd.ClientData([columns])


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("tsize ~ age + grade", {}),
        ("np.log(tsize) ~ age + bmi", {"weights": "weight", "offset": "share"}),
        ("tsize ~ 0 + age + bmi", {"freq_weights": "copies"}),
        ("relapsed ~ age + C(grade) + treated", {"family": "binomial"}),
        ("relapsed ~ 1", {"family": "binomial", "offset": "weight", "freq_weights": "copies"}),
        ("share ~ age", {"family": "binomial", "weights": "copies"}),
        ("relapsed ~ treated + I(age / 10)", {"family": "poisson", "exposure": "days"}),
        ("progrec ~ age", {"family": "poisson", "weights": "weight", "freq_weights": "copies"}),
    ],
)
@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_each_family_with_weights_offsets_and_robust_errors(
    patients, pooled, formula, options, cov_type
):
    fit = glm(formula, patients, cov_type=cov_type, **options)
    expected = reference(formula, pooled, cov_type=cov_type, **options)
    assert_same(fit, expected)
    for name in ("llf", "aic", "deviance", "pearson_chi2", "scale", "df_model", "df_resid", "nobs"):
        assert getattr(fit, name) == pytest.approx(getattr(expected, name), rel=1e-9), name
    assert fit.n_dropped == len(pooled) - expected.nobs


@pytest.mark.parametrize(
    "terms",
    [
        "grade * treated",
        "grade:treated",
        "0 + grade + treated:age",
        "grade / age",
        "(age + pnodes + menostat) ** 2 - age:pnodes",
        "C(grade, Treatment('II')) + C(year) + grade:age",
        "C(grade, levels=['III', 'II', 'I']) + np.sqrt(pnodes) + Q('age') + I(-age ** 2 / 100)",
        "pnodes:I(age > 50)",
        "0 + I(age > 50)",
        "treated:I(age > 50) + I((age < 60) * (pnodes > 3)) + I(1 * (age > 40) + (pnodes > 9))",
    ],
)
def test_terms_and_their_names(patients, pooled, terms):
    assert_same(glm(f"tsize ~ {terms}", patients), reference(f"tsize ~ {terms}", pooled))


def test_a_sum_of_comparisons_is_refused_as_ambiguous(patients):
    with pytest.raises(DataError, match="could be a count as in R"):
        glm("tsize ~ I((age > 50) + (pnodes > 3))", patients)


def test_any_heading_and_truth_values_in_a_formula():
    y, x = [1.0, 2.5, 2.0, 4.5, 4.0], [1.0, 2.0, 3.0, 5.0, 8.0]
    data = one_client(**{"y.1": y, "Dose (mg)": x, "ok": [True, False, True, True, False]})
    fit = glm("y.1 ~ log(`Dose (mg)`) + ok + I(`Dose (mg)` > 2)", data)
    design = np.column_stack([np.ones(5), np.log(x), [1, 0, 1, 1, 0], [0, 0, 1, 1, 1]])
    assert_allclose(fit.params, np.linalg.lstsq(design, y)[0])
    assert list(fit.params.index[1:3]) == ["log(`Dose (mg)`)", "ok[T.True]"]


def test_a_logistic_and_a_cox_model_at_sites_of_which_one_lacks_a_level(held, pooled):
    formula = "relapsed ~ age + C(grade) + year"
    assert_same(glm(formula, held, family="binomial"), reference(formula, pooled, "binomial"), 1e-7)
    fit = cox("age + grade + bmi", held, **FOLLOW_UP)
    complete = pooled.dropna()
    model = sm.PHReg.from_formula(
        "months ~ age + grade + bmi", complete, "relapsed", strata=complete["site"], ties="efron"
    )
    assert_allclose(fit.params[model.exog_names], model.fit().params, 1e-8)
    assert (fit.nobs, fit.n_dropped) == (len(complete), len(pooled) - len(complete))


def test_a_large_mean_with_a_small_spread(either, pooled):
    """The references get the column centred, since they would lose the digits themselves."""
    centred = pooled.assign(stamp=pooled["stamp"] - 1e9)
    fit = glm("relapsed ~ stamp + age", either, family="binomial")
    expected = reference("relapsed ~ stamp + age", centred, "binomial")
    assert_allclose(fit.params[1:], expected.params[1:], 1e-9)
    assert_allclose(fit.bse[1:], expected.bse[1:], 1e-9)
    assert_allclose(fit.params["Intercept"], expected.params @ [1, -1e9, 0], 1e-9)


def test_powers_of_the_calendar_year_match_exact_arithmetic(patients, pooled):
    x = sympy.Matrix([[year**power for power in range(4)] for year in pooled["year"].tolist()])
    exact = (x.T * x).solve(x.T * sympy.Matrix(pooled["tsize"].tolist()))
    fit = glm("tsize ~ year + I(year**2) + I(year**3)", patients)
    assert_allclose(fit.params, list(map(float, exact)), 1e-6)


@pytest.mark.parametrize("duration", ["days", "months"])
def test_cox_is_stratified_by_client_with_efrons_ties(patients, pooled, duration):
    formula = "age + treated * grade + year + np.log(pnodes)"
    fit = cox(formula.replace("year", "stamp"), patients, duration=duration, event="relapsed")
    centred = pooled.assign(year=pooled["stamp"] - 1e9).drop(columns="bmi")
    expected = lifelines.CoxPHFitter().fit(
        centred, duration, "relapsed", strata="site", formula=formula,
        fit_options={"precision": 1e-12, "r_precision": 1e-16},
    )  # fmt: skip
    names = [name.replace("year", "stamp") for name in expected.params_.index]
    assert_allclose(fit.params[names], expected.params_, 1e-6)
    assert_allclose(fit.bse[names], expected.standard_errors_, 1e-6)
    assert_allclose(fit.hazard_ratios[names], expected.hazard_ratios_, 1e-6)
    assert (fit.llf, fit.n_events) == (pytest.approx(expected.log_likelihood_), 299)


def test_clients_with_no_rows_or_no_events_add_nothing_to_a_cox_model(patients, pooled):
    fewer = patients.derive("keep", lambda site, relapsed: site + relapsed < 2, "site", "relapsed")
    fit = cox("age", fewer.filter("keep", "==", True), **FOLLOW_UP)
    first = pooled[pooled["site"] == 0]
    expected = sm.PHReg(first["months"], first[["age"]], first["relapsed"], ties="efron").fit()
    assert_allclose([fit.params, fit.bse], [expected.params, expected.bse], 1e-8)


def test_a_collinear_term_is_named_and_left_out(patients, pooled):
    data = patients.derive("born", lambda year, age: year - age).derive(
        "same", lambda age: 0 * age + 0.1
    )
    with pytest.warns(UserWarning, match="collinear.*: born, same"):
        fit = glm("relapsed ~ age + year + born + same", data, family="binomial")
    assert fit.aliased == ["born", "same"]
    assert "collinear" in fit.summary()
    expected = reference("relapsed ~ age + year", pooled, "binomial")
    assert_allclose([fit.params[:3], fit.bse[:3]], [expected.params, expected.bse], 1e-7)


def test_cox_names_a_term_that_is_the_same_within_each_client(patients):
    with pytest.warns(UserWarning, match="with the strata: site"):
        assert cox("site + age", patients, **FOLLOW_UP).aliased == ["site"]
    with pytest.raises(DataError, match="within any client"):
        cox("site", patients, **FOLLOW_UP)


@pytest.mark.parametrize(
    ("model", "term"),
    [
        (lambda data: glm("relapsed ~ age + sure", data, family="binomial"), "sure"),
        (lambda data: glm("relapsed ~ age + rare", data, family="binomial"), "rare"),
        (lambda data: glm("relapsed ~ age + rare", data, family="poisson"), "rare"),
        (lambda data: glm("I(age > 50) ~ age", data, family="binomial"), "age"),
        (lambda data: glm("I(age < 0) ~ 1", data, family="binomial"), "Intercept"),
        (lambda data: cox("age + rare", data, **FOLLOW_UP), "rare"),
        (lambda data: cox("I(months / 2)", data, **FOLLOW_UP), r"I\(months / 2\)"),
    ],
)
def test_separation_is_an_error_that_names_the_term(patients, model, term):
    data = patients.derive("sure", lambda relapsed: relapsed)
    data = data.derive("rare", lambda relapsed, age: (relapsed == 0) & (age > 76))
    with pytest.raises(DataError, match=rf"no finite estimate for {term}(\[T.True\])?, because of"):
        model(data)


def test_a_strong_effect_is_not_taken_for_separation():
    x = np.linspace(-30, 30, 400)
    frame = pd.DataFrame({"x": x, "y": (x > 0) ^ np.isin(np.arange(400), [199, 200])}).astype(float)
    fit = glm("y ~ x", fd.ClientData([frame]), family="binomial")
    with np.errstate(all="ignore"):
        expected = sm.Logit(frame["y"], sm.add_constant(frame["x"])).fit(disp=False, tol=1e-12)
    assert_allclose(
        [fit.params["x"], fit.bse["x"]], [expected.params["x"], expected.bse["x"]], 1e-7
    )


@pytest.mark.parametrize(
    "code", ["open('{}', 'w')", "I(open('{}', 'w').close())", "C(grade, levels=open('{}', 'w'))"]
)
def test_a_formula_is_never_run_as_python(patients, tmp_path, code):
    with pytest.raises(DataError, match="A formula cannot have"):
        glm("tsize ~ " + code.format(tmp_path / "ran"), patients)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda data: glm("age + tsize", data), "needs an outcome"),
        (lambda data: glm("age ~ tsize +", data), "not a formula"),
        (lambda data: glm("age ~ tsize | site", data), "several parts"),
        (lambda data: glm("age + year ~ tsize", data), "one number left"),
        (lambda data: glm("age ~ 0", data), "no term"),
        (lambda data: glm("age ~ height", data), "no column 'height'"),
        (lambda data: glm("age ~ log(progrec)", data), r"log\(progrec\) is not a finite number"),
        (lambda data: glm("age ~ year + C(year)", data), "both as numbers and as categories"),
        (lambda data: glm("age ~ C(days)", data), "over 100 categories"),
        (lambda data: glm("age ~ C(grade, Treatment('IV'))", data), "no level 'IV'"),
        (lambda data: glm("age ~ grade", data.filter("grade", "==", "I")), "only one level"),
        (lambda data: glm("age ~ bmi", data.subset([2])), "No row has a value"),
        (lambda data: glm("age ~ 1", data.select("age")), "without select"),
        (lambda data: glm("treated ~ age", data, family="binomial"), "holds text.*encode"),
        (lambda data: glm("age ~ 1", data, family="binomial"), "age must be from 0 to 1"),
        (lambda data: glm("I(-age) ~ 1", data, family="poisson"), "not negative"),
        (lambda data: glm("age ~ 1", data, family="poisson", exposure="progrec"), "above 0"),
        (
            lambda data: glm("age ~ 1", data.derive("w", lambda age: age - 30), weights="w"),
            "weights",
        ),
        (lambda data: glm("age ~ 1", data, family="gamma"), "gaussian, binomial, poisson"),
        (lambda data: cox("days ~ age", data, **FOLLOW_UP), "Leave out the ~"),
        (lambda data: cox("age", data, duration="days", event="copies"), "1 for an event"),
        (lambda data: cox("age", data.filter("relapsed", "==", 0), **FOLLOW_UP), "No row has an"),
    ],
)
def test_mistakes_are_named(patients, call, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        call(patients)
