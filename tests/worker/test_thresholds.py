"""A site that allows `fd.stats`, and drivers that try to get round its thresholds."""

import contextlib

import attrs
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from lifelines.datasets import load_gbsg2

import fedra as fd
from fedra.data import views
from fedra.errors import DataError, RefusedError
from fedra.executors.federating.plan_run import PlanRun
from fedra.stats.cases import Cases
from fedra.stats.programs import Frequencies, GlmStep, Moments, Products, notation
from fedra.stats.programs.expressions import Design, Expression, constant
from fedra.stats.programs.linear_models import Model
from fedra.worker import subsets
from fedra.worker.ledger import Ledger
from tests.support.workers import run_command
from tests.worker.sites import connected_site, steward, total, worker_in

_random = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "ward": np.arange(300) % 3,
        "age": np.r_[93, 92, _random.integers(30, 80, 298)],
        "arm": _random.choice(["a", "b"], 300),
        "cause": ["rare"] * 3 + ["common"] * 297,
        "days": _random.integers(1, 1000, 300),
        "died": _random.integers(0, 2, 300),
    }
)
PATIENTS = fd.held("patients")
AGE = Expression("column", value=0)


def site_in(folder, *flags):
    return connected_site(folder, "--allow=stats", *flags, rows=ROWS.to_csv(index=False))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with site_in(folder := tmp_path_factory.mktemp("site")):
        yield folder


@pytest.fixture
def site(folder):
    run_command("ledger", "forget-subsets", folder / "state")


def test_a_study_needs_no_approval(site):
    formula, follow_up = "died ~ age + arm", {"duration": "days", "event": "died"}
    expected = smf.glm(formula, ROWS, family=sm.families.Binomial()).fit()
    found = fd.stats.glm(formula, PATIENTS, family="binomial")
    assert found.params.to_dict() == pytest.approx(expected.params.to_dict())
    assert fd.stats.describe(PATIENTS, "age")["mean"]["age"] == pytest.approx(ROWS.age.mean())
    assert fd.stats.table1(PATIENTS, ["age", "died"], by="arm").to_pandas().size
    assert fd.stats.cox("age + arm", PATIENTS, **follow_up).n_events == ROWS.died.sum()
    assert fd.stats.logrank(PATIENTS, by="arm", **follow_up).nobs == 300
    curves = fd.stats.kaplan_meier(PATIENTS, times=[300, 600], by="arm", **follow_up)
    assert curves.n_events.to_numpy().sum() == ROWS.died[ROWS.days <= 600].sum()


@pytest.mark.parametrize(
    ("statistic", "rule"),
    [
        (lambda: fd.stats.crosstab(PATIENTS, "cause", "arm"), "min-cell"),
        (
            lambda: fd.stats.crosstab(PATIENTS.encode("cause", ["rare", "common"]), "cause", "arm"),
            "min-cell",
        ),
        (lambda: fd.stats.describe(PATIENTS.filter("age", ">", 90), "days"), "min-cell"),
        (
            lambda: fd.stats.kaplan_meier(
                PATIENTS, duration="days", event="died", times=range(0, 999, 9)
            ),
            "min-cell",
        ),
        (lambda: fd.stats.glm("days ~ I(age > 90)", PATIENTS), "min-cell"),
        (lambda: fd.stats.glm("days ~ I(age + 1000 * (age == 93))", PATIENTS), "min-cell"),
        (lambda: fd.stats.glm("days ~ exp(3 * age)", PATIENTS), "no extremes"),
        (
            lambda: fd.stats.glm("I(age + days / (1e4 + 1e12 * (age - 93) ** 2)) ~ 1", PATIENTS),
            "no extremes",
        ),
        (lambda: fd.stats.glm("I(days + abs(age - 92.5) + age) ~ 1", PATIENTS), "no extremes"),
        (lambda: fd.stats.describe(PATIENTS, "age", percentiles=[1]), "no extremes"),
        (lambda: fd.stats.describe(PATIENTS.take(50), "age"), "rows as they are"),
        (lambda: fd.stats.describe(PATIENTS.fill_missing(1e9), "age"), "rows as they are"),
    ],
)
def test_a_refusal_names_the_rule_and_nothing_from_the_data(site, statistic, rule):
    with pytest.raises(RefusedError, match=rule) as refusal:
        statistic()
    assert not any(word in refusal.value.message for word in ("rare", "93", "92", " 3 ", " 2 "))


def test_a_model_cannot_have_many_parameters_for_its_rows(tmp_path):
    with site_in(tmp_path, "--max-parameter-ratio=0.009"):
        assert fd.stats.glm("days ~ age", PATIENTS).nobs == 300
        with pytest.raises(RefusedError, match="--max-parameter-ratio"):
            fd.stats.glm("days ~ age + died", PATIENTS)


def test_arguments_cannot_put_all_the_weight_on_the_oldest(site):
    ones, cases = constant(1), Cases(PATIENTS, ["age"])
    step = GlmStep(Model("poisson", Design(1, (AGE,)), ones, constant(0), ones, ones))
    given = {"transform": np.eye(1), "centre": [0.0], "shift": [0.0]}
    assert cases.sums(step, ["age"], coefficients=[0.01], **given)["rows"] == 300
    with pytest.raises(RefusedError, match="no extremes"):
        cases.sums(step, ["age"], coefficients=[5.0], **given)
    steep = Products(Design(1, (AGE,)), Expression("exp", (AGE,)))
    with pytest.raises(RefusedError, match="no extremes"):
        cases.sums(steep, ["age"], centre=[0.0], transform=np.eye(1))


@pytest.mark.parametrize(
    "text",
    [
        notation.to_text(Moments(1), is_secure=False),
        notation.to_text(Frequencies((10_000,) * 9), is_secure=True),
        '["moments", false, {"groups": 1000000000}]',
        "[" * 10_000,
    ],
    ids=["another program", "too large to build", "past the limit", "deep"],
)
def test_a_program_cannot_pass_for_a_statistic(site, text):
    view = PATIENTS.select("age")
    with pytest.raises(RefusedError, match="not approved"):
        total(view._with_view(attrs.evolve(view._view, statistic=text)))


def test_naming_a_client_twice_does_not_fill_a_cell(site):
    with pytest.raises(DataError, match="twice"):
        fd.stats.crosstab(PATIENTS._chosen(views.Subset((0,) * 9)), "cause", "arm")


def test_near_subsets_are_refused_also_after_a_restart_and_a_refresh(tmp_path):
    def mean_of(data):
        return fd.stats.describe(data, "days")["mean"]["days"]

    def is_too_near(statistic, *arguments, **options):
        with pytest.raises(RefusedError, match="differ from those of an earlier one"):
            statistic(*arguments, **options)
        return True

    with site_in(tmp_path) as worker:
        assert mean_of(PATIENTS) == pytest.approx(ROWS.days.mean())
        assert mean_of(PATIENTS.filter("age", "<", 70)) == pytest.approx(
            ROWS.days[ROWS.age < 70].mean()
        )
        worker.restart()
        assert is_too_near(mean_of, PATIENTS.filter("age", "!=", 93))
        follow_up = {"duration": "days", "event": "died"}
        fd.stats.kaplan_meier(PATIENTS, times=[500], **follow_up)
        assert is_too_near(
            fd.stats.kaplan_meier, PATIENTS, times=[ROWS.days[ROWS.days > 500].min()], **follow_up
        )
        for added, is_refused in [(0, False), (2, True), (5, False)]:
            rows = pd.concat([ROWS, ROWS[10 : 10 + added].assign(days=1)]).iloc[::-1]
            rows.to_csv(tmp_path / "patients.csv", index=False)
            assert worker.reload()
            if is_refused:
                assert is_too_near(mean_of, PATIENTS)
            else:
                assert mean_of(PATIENTS) == pytest.approx(rows.days.mean())


def test_sketches_never_take_two_sets_for_further_apart_than_they_are(tmp_path):
    random, ledger, allowed = np.random.default_rng(0), Ledger(tmp_path), 0
    for _ in range(60):
        hashes = random.integers(2**64, size=random.choice([30, 50_000]), dtype=np.uint64)
        left, right = random.integers(1, 6, 2)
        try:
            subsets.note(ledger, [hashes[left:], hashes[:-right]], 6)
        except RefusedError:
            assert left + right < 8
        else:
            assert left + right >= 6
            allowed += 1
    assert subsets.count(ledger) == 2 * allowed > 40


def test_thresholds_hold_under_secure_sums_whose_bound_cannot_probe_a_client(tmp_path, monkeypatch):
    at_clients, rows = PlanRun._at_clients, ROWS.to_csv(index=False)

    async def with_a_low_bound(run, stage):
        run._values[stage.shared[-1]] = np.array(3, np.uint64)
        await at_clients(run, stage)

    rules = "--allow=stats", "--release=secure-sums"
    with contextlib.ExitStack() as stack:
        sites = [stack.enter_context(worker_in(tmp_path / x, *rules, rows=rows)) for x in "abc"]
        stack.enter_context(fd.connect([each.address for each in sites]))
        assert fd.stats.describe(PATIENTS, "age")["nobs"]["age"] == 900
        with pytest.raises(RefusedError, match="--min-cell"):  # All three together have nine.
            fd.stats.crosstab(PATIENTS, "cause", "arm")
        monkeypatch.setattr(PlanRun, "_at_clients", with_a_low_bound)
        with pytest.raises(RefusedError, match="own bound"):
            fd.stats.describe(PATIENTS, "days")


def test_a_real_cox_model_passes_and_a_median_can_be_approved(tmp_path):
    trial = load_gbsg2()[::3].assign(ward=0)
    expected = sm.PHReg.from_formula("time ~ pnodes", trial, "cens", ties="efron").fit()
    with connected_site(
        tmp_path, "--allow=stats", "--approval-queue", rows=trial.to_csv(index=False)
    ):
        found = fd.stats.cox("pnodes", PATIENTS, duration="time", event="cens")
        assert found.params["pnodes"] == pytest.approx(expected.params[0])
        with pytest.raises(fd.errors.ApprovalPendingError):
            fd.stats.describe(PATIENTS, "age", percentiles=[0.5])
        steward(tmp_path, "accept", 1)
        assert (
            fd.stats.describe(PATIENTS, "age", percentiles=[0.5])["50%"]["age"]
            == trial.age.median()
        )
