"""Tables, tests and curves equal those of pandas, SciPy, statsmodels and lifelines."""

import csv

import lifelines
import lifelines.statistics
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import fedra as fd
from fedra import stats
from fedra.errors import DataError

pytestmark = pytest.mark.filterwarnings("ignore:::lifelines")

FOLLOW_UP = {"duration": "days", "event": "relapsed"}
GRID = range(0, 2600, 180)


def on_grid(days, grid):
    """Each duration rounded up to the grid. Those beyond it stay as they are."""
    return days.map(lambda day: next((time for time in grid if time >= day), day))


def test_table1(patients, pooled):
    columns = ["age", "grade", "bmi", "year", "pnodes"]
    table = stats.table1(patients, columns, by="treated", categorical="year", nonnormal="pnodes")
    groups = {"Overall": pooled, **dict(list(pooled.groupby("treated")))}
    for heading, own in groups.items():
        numbers = table.numbers[heading].sort_index()
        assert numbers["n", "", "count"] == len(own)
        for name in ("age", "bmi"):
            found = [numbers[name, "", statistic] for statistic in ("count", "mean", "std")]
            assert_allclose(found, own[name].agg(["count", "mean", "std"]), 1e-12)
        for name in ("grade", "year"):
            for level, count in own[name].value_counts().items():
                assert numbers[name, str(level), "count"] == count
                assert numbers[name, str(level), "percent"] == pytest.approx(100 * count / len(own))
        quartiles = [numbers["pnodes", "", share] for share in ("25%", "50%", "75%")]
        assert_array_equal(quartiles, own["pnodes"].quantile([0.25, 0.5, 0.75]))
    assert table.missing.to_dict() == pooled[columns].isna().sum().to_dict()
    anova = scipy.stats.f_oneway(groups["no"]["bmi"].dropna(), groups["yes"]["bmi"].dropna())
    counts = pd.crosstab(pooled["grade"], pooled["treated"])
    expected = [anova.pvalue, scipy.stats.chi2_contingency(counts).pvalue]
    assert_allclose(table.pvalues[["bmi", "grade"]], expected, 1e-9)


def test_table1_prints_as_a_paper_has_it():
    columns = {
        "x": [1, 2, 6, 9, 5],
        "ok": [True, False, True, None, True],
        "arm": [1, 1, 2, 2, None],
    }
    table = stats.table1(fd.ClientData([columns]), ["x", "ok"], by="arm", pvalues=True)
    assert [" ".join(line.split()) for line in str(table).splitlines()] == [
        "Baseline characteristics by arm",
        "variable level Overall 1 2 Missing p",
        "n 4 2 2",
        "x mean (SD) 4.5 (3.7) 1.5 (0.7) 7.5 (2.1) 0 0.063",
        "ok False 1 (33.3%) 1 (50.0%) 0 (0.0%) 1 0.386",
        "ok True 2 (66.7%) 1 (50.0%) 1 (100.0%)",
        "Rows: 4 used, 1 dropped for missing values.",
    ]


def test_table1_takes_levels_from_encode_and_allows_a_column_with_no_value(patients):
    data = patients.subset([2]).encode("grade", ["III", "II", "I"])
    table = stats.table1(data, ["grade", "bmi"]).to_pandas()
    assert list(table.loc["grade"].index) == ["III", "II", "I"]
    assert list(table["Overall"][-2:]) == ["0 (0.0%)", "- (-)"]


def test_describe(either, pooled):
    columns = ["bmi", "stamp"]
    found = stats.describe(either, columns, percentiles=[0, 0.3, 1]).to_pandas()
    expected = pooled[columns].describe([0, 0.3, 1]).T
    assert_allclose(
        found[["nobs", "mean", "0%", "30%", "100%"]],
        expected[["count", "mean", "0%", "30%", "100%"]],
        1e-14,
    )
    assert_allclose(found["std"], [pooled["bmi"].std(), (pooled["stamp"] - 1e9).std()], 1e-12)
    assert list(found["missing"]) == [pooled["bmi"].isna().sum(), 0]


def test_crosstab(either, pooled):
    found = stats.crosstab(either, "grade", "year")
    counts = pd.crosstab(pooled["grade"], pooled["year"])
    assert found.table.to_dict() == counts.to_dict()
    expected = sm.stats.Table(counts)
    test = expected.test_nominal_association()
    assert_allclose(
        [found.statistic, found.df, found.pvalue], [test.statistic, test.df, test.pvalue]
    )
    assert_allclose(found.fittedvalues, expected.fittedvalues)


@pytest.mark.parametrize("usevar", ["pooled", "unequal"])
def test_t_test(either, pooled, usevar):
    found = stats.t_test(either, "bmi", by="treated", value=0.5, usevar=usevar)
    groups = [sm.stats.DescrStatsW(own.dropna()) for _, own in pooled.groupby("treated")["bmi"]]
    comparison = sm.stats.CompareMeans(*groups)
    expected = comparison.ttest_ind(usevar=usevar, value=0.5)
    assert_allclose([found.statistic, found.pvalue, found.df], expected, 1e-10)
    assert_allclose(found.conf_int(), comparison.tconfint_diff(usevar=usevar), 1e-10)
    assert found.n_dropped == pooled["bmi"].isna().sum()


def test_t_test_of_one_sample(patients, pooled):
    found, expected = (
        stats.t_test(patients, "age", value=53),
        scipy.stats.ttest_1samp(pooled["age"], 53),
    )
    assert_allclose([found.statistic, found.pvalue], [expected.statistic, expected.pvalue], 1e-9)


def test_correlation(either, pooled):
    columns = ["age", "bmi", "stamp"]
    found = stats.correlation(either.derive("same", lambda age: 0 * age + 0.1), [*columns, "same"])
    complete = pooled[columns].dropna() - [0, 0, 1e9]
    assert_allclose(found.corrcoef.loc[columns, columns], complete.corr(), 1e-10)
    assert_allclose(found.cov.loc[columns, columns], complete.cov(), 1e-10)
    expected = scipy.stats.pearsonr(complete["age"], complete["bmi"]).pvalue
    assert found.pvalues.loc["age", "bmi"] == pytest.approx(expected, rel=1e-9)
    assert found.corrcoef["same"].isna().all()
    assert "same has no spread" in found.summary()


@pytest.mark.parametrize("grid", [GRID, range(2660)], ids=["coarse", "every day"])
def test_kaplan_meier(either, pooled, grid):
    curves = stats.kaplan_meier(either, **FOLLOW_UP, times=grid, by="treated")
    for level, own in pooled.groupby("treated"):
        days = on_grid(own["days"], grid) if grid is GRID else own["days"]
        expected = lifelines.KaplanMeierFitter().fit(days, own["relapsed"], timeline=grid)
        assert_allclose(curves.surv_prob[level], expected.survival_function_.iloc[:, 0], 1e-10)
        band = curves.to_pandas().loc[level, ["[0.025", "0.975]"]]
        assert_allclose(band, expected.confidence_interval_, 1e-9)
        other = sm.SurvfuncRight(days, own["relapsed"])
        inside = other.surv_times <= grid[-1]
        for name in ("surv_prob_se", "n_risk", "n_events"):
            found = getattr(curves, name)[level][other.surv_times[inside]]
            assert_allclose(found, getattr(other, name)[inside], 1e-9)


def test_a_plot_has_a_step_for_each_time(patients, tmp_path):
    curves = stats.kaplan_meier(patients, **FOLLOW_UP, times=GRID)
    (axes,) = curves.plot(tmp_path / "curve.png").axes
    assert_array_equal(axes.lines[0].get_xydata()[1:], curves.surv_prob.reset_index())
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_logrank(either, pooled):
    found = stats.logrank(either, duration="months", event="relapsed", by="grade")
    # statsmodels needs every group in every stratum, so it gets a row that ends before any event.
    padded = pd.concat([pooled, pooled[:1].assign(site=2, grade="I", months=0, relapsed=0)])
    expected = sm.duration.survdiff(
        padded["months"], padded["relapsed"], padded["grade"], strata=padded["site"]
    )
    assert_allclose([found.statistic, found.pvalue, found.df], [*expected, 2], 1e-8)

    found = stats.logrank(either, **FOLLOW_UP, by="grade", times=range(0, 2701, 180))
    days = on_grid(pooled["days"], range(0, 2701, 180))
    expected = lifelines.statistics.multivariate_logrank_test(
        days, pooled["grade"], pooled["relapsed"]
    )
    assert_allclose(
        [found.statistic, found.pvalue], [expected.test_statistic, expected.p_value], 1e-8
    )


@pytest.mark.filterwarnings("ignore:Glyph")
def test_levels_stay_text_in_a_terminal_a_page_a_spreadsheet_and_a_plot(tmp_path):
    levels = ["=1+1", "<b>$x^$\x1b", "_hidden"]
    data = fd.ClientData([{"kind": levels * 2, "days": range(6), "relapsed": [1, 0] * 3}])
    table = stats.crosstab(data, "kind", "relapsed")
    table.to_csv(tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["kind", levels[1], "'=1+1", "_hidden"]
    assert "\x1b" not in str(table)
    assert "&lt;b&gt;" in table._repr_html_()
    figure = stats.kaplan_meier(data, **FOLLOW_UP, times=[2, 9], by="kind").plot(tmp_path / "a.svg")
    assert len(figure.axes[0].get_legend().get_texts()) == 3


def test_a_fit_goes_to_pandas_and_csv_with_all_its_digits(patients, tmp_path):
    fit = stats.glm("relapsed ~ age", patients, family="binomial")
    fit.to_csv(tmp_path / "fit.csv")
    again = pd.read_csv(tmp_path / "fit.csv", index_col=0)
    pd.testing.assert_frame_equal(again, fit.to_pandas(), rtol=1e-13)
    assert fit.to_pandas().loc["age", "odds ratio"] == np.exp(fit.params["age"])


def read(tmp_path, *texts, **options):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_text("x;y\n" + "".join(f"{x};a\n" for x in text.split()))
    return fd.ClientData.from_file(tmp_path / "*.csv", **options)


@pytest.mark.parametrize(
    ("texts", "counts"),
    [
        (["2 10 1", "1.0 2.0"], {1: 2, 2: 2, 10: 1}),
        (["0,5 1,5", "0.5"], {0.5: 2, 1.5: 1}),
        (["TRUE false", "1"], {False: 1, True: 2}),
        (["Yes no Yes", "yes"], {"no": 1, "Yes": 3}),
        (["control Drug"], {"Drug": 1, "control": 1}),
        (["01 1", "1"], {"01": 1, "1": 2}),
        (["Ärztin 医師"], {"Ärztin": 1, "医師": 1}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*only in case")
def test_levels_are_the_same_however_they_are_spelled(tmp_path, texts, counts):
    table = stats.crosstab(read(tmp_path, *texts), "x", "y").table
    assert list(table["a"].items()) == list(counts.items())


@pytest.mark.parametrize(
    ("text", "options", "complaint"),
    [
        ("20 30 NA", {}, "looks like numbers or dates"),
        ("2020-01-02 2020-01-03", {}, "looks like numbers or dates"),
        ("250.1 250.10", {"categorical": "x"}, "differ as text but are equal as numbers"),
        ("a" * 97, {}, "over 96 bytes"),
        ("1 inf", {}, "infinite"),
    ],
)
def test_a_column_that_could_be_misread_is_refused(tmp_path, text, options, complaint):
    with pytest.raises(DataError, match=complaint):
        stats.table1(read(tmp_path, text), "x", **options)


@pytest.mark.parametrize(
    ("texts", "options"),
    [
        (["250.1 250.10"], {"thousands": ","}),
        (["1,1 1,10"], {}),
        (["1,1", "1.10"], {}),
        (["1 1.0"], {"types": {"x": "str"}}),
        (["1 2 unknown", "1.0 2.0"], {}),
        (["1,5 unknown", "1.5"], {}),
    ],
)
def test_categories_that_are_equal_as_numbers_neither_merge_nor_split(tmp_path, texts, options):
    data = read(tmp_path, *texts, **options)
    with pytest.raises(DataError, match=r"'x' has categories that differ as text.*declare"):
        stats.crosstab(data, "x", "y")
    table = stats.crosstab(data.declare(x="str"), "x", "y").table
    assert list(table.index) == sorted(" ".join(texts).split())


def test_categories_that_differ_only_in_case_never_merge_in_silence(tmp_path):
    with pytest.raises(DataError, match=r"'x' differ only in case.*encode"):
        stats.crosstab(read(tmp_path, "AA Aa aa aa"), "x", "y")
    with pytest.warns(UserWarning, match=r"count as one level: \[\['AA', 'Aa', 'aa'\]\].*encode"):
        stats.crosstab(read(tmp_path, "AA Aa aa unknown"), "x", "y")
    data = fd.ClientData([{"x": ["AA", "Aa", "aa", "aa"], "y": [1.0, 2.0, 4.0, 6.0]}])
    fit = stats.glm("y ~ C(x, Treatment('aa'))", data.encode("x", ["AA", "Aa", "aa"]))
    assert_allclose(fit.params, [5, -4, -3])


def test_a_filler_is_a_level_among_numbers(tmp_path):
    data = read(tmp_path, "0,5 NA 2", missing="NA").fill_missing({"x": 0})
    assert list(stats.crosstab(data, "x", "y").table.index) == [0, 0.5, 2]


def test_a_value_for_all_missing_ones_fills_the_same_rows_in_each_call(patients, pooled):
    found = stats.t_test(patients.fill_missing(0), "bmi", by="treated")
    assert_allclose(found.groups["mean"], pooled.fillna(0).groupby("treated")["bmi"].mean())


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda data: stats.describe(data, "grade"), "holds text"),
        (lambda data: stats.describe(data, "age", percentiles=[50]), "from 0 to 1"),
        (lambda data: stats.describe([[1.0]], "age"), "takes fd.ClientData"),
        (lambda data: stats.table1(data, ["age", "AGE"]), "each only once"),
        (lambda data: stats.table1(data, "age", nonnormal="bmi"), "among the table's columns"),
        (lambda data: stats.t_test(data, "age", by="grade"), "two groups, but 'grade' has 3"),
        (lambda data: stats.kaplan_meier(data, **FOLLOW_UP, times=[2, 1]), "rising numbers"),
        (
            lambda data: stats.kaplan_meier(data, duration="days", event="age", times=[1]),
            "1 for an",
        ),
        (lambda data: stats.logrank(data, **FOLLOW_UP, by="site"), "give times="),
    ],
)
def test_mistakes_are_named(patients, call, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint):
        call(patients)
