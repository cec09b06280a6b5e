"""Tuning, on a clock that only the backends move."""

import json
import types
from concurrent.futures import ThreadPoolExecutor

import attrs
import pytest
import tensorflow as tf

import fedra as fd
from fedra.backends import TensorFlow
from fedra.errors import ExecutionError, FormatError
from fedra.executors.device import tuning
from fedra.executors.device.tuning_files import TuningFile
from tests.backends import models
from tests.backends.models import SAMPLES, at_clients, backends_in, run, run_on

double = at_clients(fd.tf_computation(lambda x: x * 2, "float32"))
CLIENTS = list(range(100))


@attrs.define(eq=False)
class Priced:
    """Each call takes `cost` on the clock, and its results are off by `error`."""

    name: str
    cost: float
    error: float = 0.0
    calls: int = 0

    def why_not(self, leaf):
        return None

    def compile(self, leaf):
        executable = TensorFlow().compile(leaf)

        def call(arguments, cancellation):
            self.calls += 1
            Priced.now += self.cost
            return [x + x.dtype.type(self.error) for x in executable(arguments, cancellation)]

        return call


@pytest.fixture
def path(tmp_path, monkeypatch):
    Priced.now = 0.0
    monkeypatch.setattr(tuning, "time", types.SimpleNamespace(perf_counter=lambda: Priced.now))
    return tmp_path / "tuning.json"


def entries(path):
    return list(json.loads(path.read_text())["entries"].values())


def test_the_fastest_that_agrees_wins_and_is_reused_without_timing(path):
    def backends():
        return [Priced("slow", 5), Priced("wrong", 1, error=1), Priced("quick", 2)]

    value, report = run(backends(), double, CLIENTS, tuning_file=path)
    assert (value, backends_in(report)) == ([2 * x for x in CLIENTS], {"quick"})
    (entry,) = entries(path)
    assert entry["winner"] == "quick, general"
    assert entry["rejected"] == {"wrong, general": "its results differ"}
    with fd.local(backends=(again := backends()), tuning_file=path) as runtime:
        (stage,) = runtime.explain(double).stages
        assert (stage.backends, stage.why) == (("quick",), "the tuning file says so")
        double(CLIENTS)
    assert [backend.calls for backend in again] == [0, 0, 100]


def test_without_a_file_or_a_clear_lead_the_first_backend_runs(path):
    assert backends_in(run([Priced("a", 9), Priced("b", 1)], double, [1])[1]) == {"a"}
    close = [Priced("a", 100), Priced("b", 99)]
    assert backends_in(run(close, double, [1], tuning_file=path)[1]) == {"a"}


@pytest.mark.parametrize(
    ("level", "calls"), [("none", 0), ("rapid", 8 * 2), ("normal", 64 * 4), ("exhaustive", 100 * 8)]
)
def test_the_level_sets_how_much_is_timed(level, calls, path):
    path.touch()
    backends = [Priced("a", 1), Priced("b", 2)]
    run(backends, double, CLIENTS, tuning_file=path, tuning_level=level, threads=1)
    assert backends[1].calls == calls
    assert bool(path.read_text()) == bool(calls)


def test_another_cpu_or_list_is_tuned_again(path, monkeypatch):
    run([Priced("a", 2), Priced("b", 1)], double, [1], tuning_file=path)
    run([Priced("a", 2), Priced("c", 1)], double, [1], tuning_file=path)
    monkeypatch.setattr(tuning, "processor", lambda: "another CPU")
    run([Priced("a", 1), Priced("b", 2)], double, [1], tuning_file=path)
    assert [entry["winner"][0] for entry in entries(path)] == ["b", "c", "a"]


def test_random_stages_and_calls_that_fail_are_not_tuned(path):
    backends = [Priced("a", 2), Priced("b", 1)]
    run(backends, fd.tf_computation(lambda: tf.random.uniform([])), tuning_file=path)
    with pytest.raises(ExecutionError):
        run(backends, fd.tf_computation(lambda x: 1 // x, "int32"), 0, tuning_file=path)
    assert backends[1].calls == 0
    assert not path.exists()


def test_real_backends_and_both_paths_are_candidates(tmp_path):
    path = tmp_path / "tuning.json"
    # XLA fuses only a stage whose results have fixed sizes.
    fixed = fd.tf_computation(lambda x: tf.reshape(models.mlp(x), [6, 4]), "float32[6,12]")
    with fd.local(tuning_file=path, tuning_level="exhaustive") as runtime:
        value, report = run_on(runtime, at_clients(fixed), [models.ROWS] * 4)
    models.assert_close(value, [models.mlp_in_numpy(models.ROWS)] * 4)
    (entry,) = entries(path)
    routes = ["litert, general", "tensorflow, fused", "tensorflow, general", "xla, fused"]
    assert sorted(entry["seconds"]) == [*routes, "xla, general"]
    assert entry["winner"] == f"{report.stages[0].backends[0]}, {report.stages[0].path}"


def test_writers_keep_each_others_entries_and_those_of_format_1(tmp_path):
    (path := tmp_path / "tuning.json").write_bytes((SAMPLES / "tuning.json").read_bytes())
    files = [TuningFile(path, is_writable=True) for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: files[n].record(str(n), {"winner": f"w{n}"}), range(8)))
    merged = TuningFile(path, is_writable=False)
    assert [merged.winner(str(n)) for n in range(8)] == [f"w{n}" for n in range(8)]
    assert merged.winner("5f0c1b7e9a3d4c62b8e1f07a2d9c4e35") == "xla, fused"


@pytest.mark.parametrize(
    "text",
    [
        "{",
        "[]",
        '{"format": "fedra.tuning/2"}',
        '{"format": "fedra.tuning/1", "entries": {"a": 1}}',
    ],
)
def test_another_file_is_refused_and_left_alone(text, path):
    path.write_text(text)
    with pytest.raises(FormatError, match="Mend it, or delete it"):
        fd.local(tuning_file=path)
    assert path.read_text() == text


def test_bad_options_are_refused(path):
    with pytest.raises(ValueError, match="none, rapid, normal, exhaustive"):
        fd.local(tuning_file=path, tuning_level=3)
    with pytest.raises(ValueError, match="needs a tuning_file"):
        fd.local(tuning_level="rapid")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        fd.local(tuning_file=path / "below")
    with pytest.raises(FileNotFoundError, match="there is no such file"):
        fd.local(tuning_file=path, tuning_level="none")
