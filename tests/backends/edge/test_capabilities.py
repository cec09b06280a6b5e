import itertools

import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import fedra as fd
from fedra.backends import XLA, registry
from fedra.backends.edge.capabilities import graph_samples, tables
from fedra.backends.edge.capabilities.tables import Table, Verdict
from fedra.backends.edge.capabilities.trials import verdict_of
from fedra.errors import FormatError
from tests.backends.models import ARMNN, COMPILERS, SAMPLES, needs
from tests.support import forks
from tests.support.workers import run_command

SAMPLE = SAMPLES / "capabilities.yaml"
DTYPES = ["bool", "int32", "float32", "float64"]
FLOAT32, FLOAT64 = (("T", "float32"),), (("T", "float64"),)


@pytest.mark.parametrize(
    ("function", "type_", "reason"),
    [
        (tf.negative, "int64", "op Neg has no int64 on xla"),
        (tf.negative, "int8", "op Neg crashes for int8 on xla"),
        (tf.math.erf, "float32", "op Erf is blocked on xla"),
        (
            lambda x: tf.cast(x, tf.int32),
            "float64",
            "op Cast gives wrong results for DstT=int32, SrcT=float64 on xla",
        ),
        (lambda x: tf.cond(x > 0, lambda: -x, lambda: x), "int32", "op Neg has no int32 on xla"),
        (tf.negative, "float32", None),
        (tf.negative, "float64", None),
        (tf.sin, "float32", None),
    ],
)
def test_format_1_refuses_what_it_lists_and_lets_the_rest_be_tried(function, type_, reason):
    leaf = fd.tf_computation(lambda x: function(x), type_).definition
    assert XLA(capabilities=SAMPLE).why_not(leaf) == reason


PAIRS = [(("A", a), ("B", b)) for a, b in itertools.product(DTYPES, repeat=2)]


@given(st.dictionaries(st.sampled_from(PAIRS), st.sampled_from(Verdict), min_size=1))
def test_folding_loses_and_adds_nothing(tmp_path_factory, verdicts):
    table = Table("xla", {"jax": "1.10"}, {"aten::op": verdicts}, {"No": "why"}, frozenset(["On"]))
    path = tmp_path_factory.mktemp("tables") / "table.yaml"
    path.write_text(tables.dumps(table))
    assert tables.read(path, "xla") == table


def test_a_full_product_is_one_constraint():
    assert tables.fold(PAIRS) == [{"A": tuple(DTYPES), "B": tuple(DTYPES)}]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("capabilities/1", "capabilities/2", "should have the line"),
        ("backend: xla", "backend: iree", "is for iree, not for xla"),
        ("blocked:", "block:", "'block' is not one of its keys"),
        ("[Erf]", "Erf", "blocked should be a list"),
        ("fails:", "fail:", "Neg has 'fail'"),
        ("T: T0", "T: T1", "neither a dtype nor an alias"),
        ("  Neg: {", "  Neg: {{", "line"),
        ("  Cast:", "  Neg:", "duplicate key"),
    ],
)
def test_a_mistake_in_a_table_is_named(old, new, message, tmp_path):
    (tmp_path / "table.yaml").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(FormatError, match=message):
        XLA(capabilities=tmp_path / "table.yaml")


@pytest.mark.parametrize(
    ("name", "least"),
    [*((name, 80) for name in COMPILERS), ("armnn", 20), ("executorch", 20)],
)
def test_the_shipped_tables_are_large_enough_and_complete(name, least):
    table = tables.shipped(name)
    assert len(table.ops) >= least
    assert table.versions
    assert not table.unprobed


@pytest.mark.parametrize("name", [*COMPILERS, ARMNN])
def test_the_shipped_tables_are_what_the_backends_do(name):
    backend = registry.to_backend(name)
    for op, combination in [("Tanh", FLOAT32), ("Tanh", FLOAT64), ("Cumsum", FLOAT32)]:
        (case,) = graph_samples.cases_of(op, dict(combination))
        assert verdict_of(backend, case) is tables.shipped(name).ops[op][combination]


@pytest.fixture
def _forked_children():
    with forks.as_executable():
        yield


@pytest.mark.usefixtures("plugin", "_forked_children")
def test_probing_survives_a_crash_and_reports_what_it_could_not_probe(tmp_path):
    path = tmp_path / "eager.yaml"
    result = run_command(
        *("backends", "probe", "eager:aborts_on=Exp:errs_on=Neg", "-o", path, "--block", "Cos"),
        *("--ops", "Exp,Neg,Sinh,Cos,Where,LeftShift", "--dtypes", "float32"),
    )
    table = tables.read(path, "eager")
    verdicts = {"Exp": Verdict.CRASHES, "Neg": Verdict.WRONG, "Sinh": Verdict.WORKS}
    assert {op: table.ops[op][FLOAT32] for op in verdicts} == verdicts
    assert table.unprobed["Cos"] == "it is blocked"
    assert "does not run in its own framework" in table.unprobed["LeftShift"]
    assert "Not probed: Cos, " in result.output


@pytest.mark.slow
@pytest.mark.usefixtures("plugin")
def test_probing_gives_up_on_an_op_that_hangs(tmp_path):
    path = tmp_path / "eager.yaml"
    options = ["--ops", "Exp,Neg", "--dtypes", "float32", "--timeout", 20]
    run_command("backends", "probe", "eager:hangs_on=Exp", "-o", path, *options)
    assert tables.read(path, "eager").ops == {
        "Exp": {FLOAT32: Verdict.CRASHES},
        "Neg": {FLOAT32: Verdict.WORKS},
    }


@pytest.mark.usefixtures("_forked_children")
def test_a_table_is_extended_or_made_anew(tmp_path):
    path = tmp_path / "litert.yaml"
    versions = registry.to_backend("litert").versions()
    planted = {"Tanh": {FLOAT32: Verdict.WRONG}, "Exp": {FLOAT32: Verdict.WRONG}}
    path.write_text(tables.dumps(Table("litert", versions, planted, blocked=frozenset(["Cos"]))))
    probe = [
        "backends",
        "probe",
        "litert",
        "-o",
        path,
        "--ops",
        "Tanh",
        "--dtypes",
        "float32,float64",
    ]
    run_command(*probe, "--extend")
    assert tables.read(path, "litert").ops == {
        **planted,
        "Tanh": {FLOAT32: Verdict.WRONG, FLOAT64: Verdict.FAILS},
    }
    run_command(*probe)
    fresh = {"Tanh": {FLOAT32: Verdict.WORKS, FLOAT64: Verdict.FAILS}}
    assert tables.read(path, "litert") == Table("litert", versions, fresh, {}, frozenset(["Cos"]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["xla", "--extend"], "Leave out --extend"),
        (["xla", "--dtypes", "float8"], "'float8' is not one of bool"),
        (["litert"], "is for xla, not for litert"),
        (["tpu9"], "there is no backend of that name"),
    ],
)
def test_a_probe_that_is_refused_leaves_the_file_alone(arguments, message, tmp_path):
    (path := tmp_path / "table.yaml").write_text(SAMPLE.read_text())
    result = run_command("backends", "probe", *arguments, "-o", path)
    assert result.exit_code != 0
    assert message in result.output
    assert path.read_text() == SAMPLE.read_text()


@needs("executorch")
def test_executorch_is_probed_against_pytorch(tmp_path):
    options = ["--ops", "aten::sum", "--dtypes", "float32,float64"]
    run_command("backends", "probe", "executorch", "-o", tmp_path / "table.yaml", *options)
    found = tables.read(tmp_path / "table.yaml", "executorch").ops["aten::sum"]
    assert found[FLOAT32] is Verdict.WORKS
    assert found.items() <= tables.shipped("executorch").ops["aten::sum"].items()


def test_the_command_explains_each_option():
    output = run_command("backends", "show", "litert").output
    assert "one of xnnpack, builtin, reference" in output
    assert f"{len(tables.shipped('litert').ops)} ops" in output
