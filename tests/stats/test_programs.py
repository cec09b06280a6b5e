"""What the programs send out, and that each follows from its description alone."""

import json
import math

import numpy as np
import pytest
from cattrs.preconf.json import make_converter
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fedra as fd
from fedra.data.views import Spelled
from fedra.errors import DataError, RefusedError, TooFewWorkersError
from fedra.learning import analytics
from fedra.planner.plans import plan_for
from fedra.stats import programs
from fedra.stats.programs import PROGRAMS, program_of
from fedra.stats.programs.expressions import Design, Expression, constant
from fedra.stats.programs.levels import MOST_LEVELS, levels_in
from fedra.stats.programs.linear_models import Model
from fedra.stats.programs.secure import secure_sum
from fedra.worker.policy import Release, aggregates_of
from tests.support.workers import Worker, run_python

X, Y, ONE = Expression("column"), Expression("column", value=1), constant(1)
DESIGN = Design(2, (ONE, Expression("log", (X,))))
MODEL = Model("binomial", DESIGN, Y, constant(0), ONE, ONE)
DESCRIPTIONS = {
    "completeness": programs.Completeness(),
    "levels": programs.LevelSketch(),
    "frequencies": programs.Frequencies((2, 3)),
    "moments": programs.Moments(2),
    "digits": programs.Digits(2, 2),
    "products": programs.Products(DESIGN, ONE),
    "glm_step": programs.GlmStep(MODEL),
    "glm_fit": programs.GlmFit(MODEL, is_robust=True),
    "cox_step": programs.CoxStep(DESIGN, X, Y),
    "grid_counts": programs.GridCounts(2, 5),
    "log_rank": programs.LogRank(2),
}
REBUILD = """
    import json, sys
    from cattrs.preconf.json import make_converter
    from fedra.stats.programs import PROGRAMS, program_of

    for name, fields in json.loads(sys.argv[1]).items():
        description = make_converter().structure(fields, PROGRAMS[name])
        print(program_of(description, is_secure=True).definition.digest)
    print(sorted({"formulaic", "pandas", "scipy", "tensorflow"} & set(sys.modules)))
"""
SUM = fd.federated_computation(secure_sum, "{float64}@CLIENTS")


def test_another_process_builds_the_same_programs_from_their_descriptions_as_json():
    assert DESCRIPTIONS.keys() == PROGRAMS.keys()
    fields = {name: make_converter().unstructure(each) for name, each in DESCRIPTIONS.items()}
    digests = [program_of(each, is_secure=True).definition.digest for each in DESCRIPTIONS.values()]
    assert run_python(REBUILD, json.dumps(fields)).split() == [*digests, "[]"]


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_a_program_is_one_secure_sum_whose_size_does_not_depend_on_the_rows(name):
    program = program_of(DESCRIPTIONS[name], is_secure=True)
    (stage,) = plan_for(program.definition).client_stages
    assert (aggregates_of(stage), stage.fetches) == (Release.SECURE_SUMS, ())
    assert all(atom.static_shape is not None for atom in program.type_signature.result.atoms)


sizes = st.floats(1e-80, 1e90)


@settings(max_examples=60)
@given(st.lists(sizes | sizes.map(lambda x: -x) | st.just(0.0), min_size=1, max_size=5))
def test_a_secure_sum_of_floats_is_rounded_only_once(values):
    assert SUM(values) == pytest.approx(math.fsum(values), rel=5e-16, abs=0)


def test_a_secure_sum_has_infinities_and_nan_as_a_plain_one_does():
    cases = [[np.inf, 1], [-np.inf, 1], [np.inf, -np.inf], [np.nan, 1], [1e300, 1]]
    assert_array_equal(list(map(SUM, cases)), [np.inf, -np.inf, np.nan, np.nan, np.inf])


def sketch(*clients):
    view = fd.ClientData([{"x": own} for own in clients])._prepared(layout=Spelled("x"))
    return program_of(programs.LevelSketch(), is_secure=True)(view, {"salt": 0})


def test_the_sum_that_finds_levels_is_the_same_wherever_each_row_is():
    texts = [f"{'long ' * 18}{number}" for number in range(MOST_LEVELS)] * 2
    together, apart = sketch(texts), sketch(texts[:7], [], texts[7:])
    assert_array_equal(together["tables"], apart["tables"])
    assert levels_in(apart["tables"], 0) == dict.fromkeys(texts, 2)


def test_a_client_with_too_many_levels_sends_none_of_them():
    sums = sketch([f"name {number}" for number in range(MOST_LEVELS + 1)])
    assert (sums["too_many"], sums["tables"].any()) == (1, False)


def test_analytics_use_secure_sums_where_a_site_requires_them(held, pooled, secure_sites):
    ages = held.select("age")
    assert analytics.count(ages) == {"rows": 686, "clients": 3}
    moments = analytics.mean_and_variance(held.select(["age", "stamp"]))
    assert_allclose(moments["mean"], pooled[["age", "stamp"]].mean(), 1e-14)
    assert_allclose(moments["variance"], (pooled[["age", "stamp"]] - [0, 1e9]).var(), 1e-12)
    counts = analytics.histogram([20, 50, 80])(ages)["counts"]
    assert_array_equal(counts, np.histogram(pooled["age"], [20, 50, 80])[0])
    assert analytics.quantiles([0.5])(ages) == [pooled["age"].median()]
    events = map(json.loads, secure_sites[0].audit.read_text().splitlines())
    released = [event for event in events if event["event"] == "released" and event["data"]]
    assert {kind for event in released for kind in event["kinds"]} == {"secure-sums"}
    twin = analytics.count.specialize("{int64[?]}@CLIENTS").secure
    assert twin.definition.digest in {event["digest"] for event in released}


def test_sums_are_plain_only_if_they_cannot_be_secure_and_the_sites_allow_it(sites, secure_sites):
    def kinds_at_west(addresses):
        before = len(sites[1].audit.read_text())
        with fd.connect(addresses):
            fd.stats.describe(fd.held("patients"), "bmi")
        events = map(json.loads, sites[1].audit.read_text()[before:].splitlines())
        return {kind for event in events for kind in event.get("kinds", ())}

    assert kinds_at_west([site.address for site in sites]) == {"secure-sums"}
    assert kinds_at_west(sites[1].address) == {"sums"}
    with fd.connect(secure_sites[0].address), pytest.raises(TooFewWorkersError):
        fd.stats.describe(fd.held("patients"), "age")


def test_min_rows_counts_only_the_rows_that_a_statistic_uses(site_files):
    flags = f"--data=patients={site_files['east']}", "--min-rows=4"
    with Worker(*flags) as east, fd.connect(east.address):
        assert fd.stats.describe(fd.held("patients"), "age")["nobs"]["age"] == 4
        with pytest.raises(RefusedError, match="--min-rows"):
            fd.stats.describe(fd.held("patients"), "bmi")


def test_a_change_of_rows_between_two_calls_is_an_error():
    loads = iter([[1.0, 2.0, 3.0]] * 2 + [[1.0, 2.0]] * 9)
    data = fd.ClientData.from_function([0], lambda _: {"x": next(loads)}, cache_bytes=1)
    with pytest.raises(DataError, match="The rows changed"):
        fd.stats.describe(data, "x")


@pytest.mark.slow
def test_the_programs_run_on_tensorflow_too(patients):
    def results():
        fit = fd.stats.cox("age + grade", patients, duration="months", event="relapsed")
        return [*fit.params, *fd.stats.glm("pnodes ~ age", patients, family="poisson").bse]

    expected = results()
    with fd.local(backends="tensorflow"):
        assert_allclose(results(), expected, 1e-9)
