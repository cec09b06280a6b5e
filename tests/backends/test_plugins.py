"""Backends from other packages, and what Fedra's own package promises."""

import importlib
import tomllib
import types
from pathlib import Path

import pytest

import fedra as fd
from fedra.backends import BackendWarning, registry
from tests.backends import models
from tests.backends.models import assert_close, at_clients, backends_in, run, run_on
from tests.support.workers import forked_workers, run_command, run_python

EXPECTED = models.mlp_in_numpy(models.ROWS)


@pytest.mark.usefixtures("plugin")
class TestASeparatePackage:
    def test_it_runs_here_and_on_a_worker(self):
        value, report = run("eager", models.mlp, models.ROWS)
        assert_close(value, EXPECTED)
        assert backends_in(report) == {"eager"}
        with forked_workers(1, backends="eager") as addresses, fd.connect(addresses) as runtime:
            value, report = run_on(runtime, at_clients(models.mlp), [models.ROWS])
            assert "only the worker can tell" in str(runtime.explain(at_clients(models.mlp)))
        assert_close(value, [EXPECTED])
        assert backends_in(report) == {"eager"}

    def test_it_gets_its_options(self):
        assert_close(run("eager:errs_on=mlp", models.mlp, models.ROWS)[0], EXPECTED + 1)
        with pytest.raises(ValueError, match=r"eager cannot honour.*aborts_on, hangs_on, errs_on"):
            fd.local(backends="eager:speed=1")

    def test_one_that_cannot_be_imported_is_skipped(self):
        with pytest.warns(BackendWarning, match="broken: .* cannot be loaded"):
            assert backends_in(run(["broken", "eager"], models.mlp, models.ROWS)[1]) == {"eager"}

    def test_the_command_lists_it(self):
        lines = {
            line.split()[0]: line for line in run_command("backends").output.split("\n") if line
        }
        assert "installed" in lines["eager"]
        assert "unavailable" in lines["broken"]
        assert all(word in lines["xla"] for word in ("installed", "jaxlib", "CPU:0", "fast_math"))


def test_fedras_own_backends_are_entry_points():
    project = tomllib.loads((Path(fd.__file__).parents[1] / "pyproject.toml").read_text())[
        "project"
    ]
    declared = project["entry-points"][registry.ENTRY_POINTS]
    names = "armnn executorch iree litert numpy tensorflow torch xla"
    assert sorted(declared) == names.split()
    for name, target in declared.items():
        module, _, attribute = target.partition(":")
        assert getattr(importlib.import_module(module), attribute) is registry.factory_named(name)
        assert name in {"numpy", "tensorflow", *project["optional-dependencies"]}


def test_exactly_these_names_are_exported():
    names = """ArmNN Backend BackendWarning Cancellation ExecuTorch Executable IREE Leaf LiteRT
        NumPy TensorFlow Torch XLA quantization_of"""
    assert sorted(fd.backends.__all__) == names.split()


def test_no_library_is_imported_until_it_is_used():
    output = run_python("""
        import sys
        import fedra as fd
        fd.local(), fd.from_model, fd.backends.IREE()
        heavy = {"ai_edge_litert", "executorch", "jax", "tensorflow", "torch", "yaml"}
        print(*heavy & set(sys.modules))
    """)
    assert output == ""


def test_what_is_not_a_backend_is_refused():
    for spec in (fd.backends.XLA, [3]):
        with pytest.raises(TypeError, match="is not a backend"):
            fd.local(backends=spec)


def test_a_backend_must_be_hashable():
    mutable = types.SimpleNamespace(name="mine", why_not=print, compile=print)
    with pytest.raises(TypeError, match="mine must be hashable"):
        fd.local(backends=[mutable])


def test_a_worker_with_no_usable_backend_does_not_start():
    with pytest.warns(BackendWarning):
        result = run_command("worker", "--listen", "127.0.0.1:0", "--backends", "tpu9")
    assert result.exit_code == 2
    assert "None of these is available" in result.output
