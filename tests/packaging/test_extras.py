"""Each set of extras that the manual names is enough for its job, outside the checkout."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.isolation import isolated

ROOT = Path(__file__).parents[2]
UV = Path(sys.executable).with_name("uv")


def page(name):
    return [ROOT / "tests/packaging/first_run.py", ROOT / name]


def on_backend(name):
    code = f"""
import fedra as fd, tensorflow as tf
with fd.local(backends=[{name!r}]):
    assert list(fd.tf_computation(lambda x: x * x, "float32[2]")([-3, 2])) == [9, 4]
"""
    return ["-c", code]


FOR_EXECUTORCH = """
import fedra as fd, torch
module, rows = torch.nn.Linear(4, 2), torch.rand(50, 4)
fd.compiler.compile(module, "m.pte", backend="executorch", data=fd.ClientData([rows]))
assert torch.allclose(torch.tensor(fd.from_model("m.pte")(rows.numpy())), module(rows), atol=0.05)
"""
FOR_OPENVINO = """
import fedra as fd, numpy as np, tensorflow as tf
model = fd.tf_computation(lambda x: x @ np.ones([2, 1], "float32"), "float32[1,2]")
on_cpu = "--intel_openvino_graph_backends=cpu"
chip = {"chip_maker": "intel", "chip_model": "LNL", "flags": [on_cpu]}
assert fd.compiler.compile(model, "m.tflite", **chip).run([[3, 4]]) == 7
"""
FROM_POSTGRESQL = f"""
import sys, fedra as fd
sys.path.append({str(ROOT)!r})
from tests.support.postgresql import postgresql
with postgresql() as url:
    ages = fd.ClientData.from_file(url, query="SELECT 30 AS age").select("age")
assert [list(own) for own in ages] == [[30]]
"""

# Each set of extras, with what Python then runs, and the libraries that only that job needs.
JOBS = {
    "": (page("docs/tutorial.md"), ()),
    "demo": (["-m", "fedra", "demo"], ()),
    "demo,torch": (page("README.md"), ()),
    "demo,xla": (page("docs/jax.md"), ("optax",)),
    "privacy": (page("docs/privacy.md"), ()),
    "tables": (page("docs/tables.md"), ()),
    "plot,stats": (page("docs/statistics.md"), ("lifelines",)),
    "ray": (page("docs/ray.md"), ()),
    "litert,torch": (page("docs/compilation.md"), ()),
    "executorch": (["-c", FOR_EXECUTORCH], ()),
    "iree": (on_backend("iree"), ()),
    "armnn": (on_backend("armnn"), ()),
    "openvino": (["-c", FOR_OPENVINO], ()),
    "postgresql": (["-c", FROM_POSTGRESQL], ("pytest",)),
}


def run(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl")).as_uri()


def install_and_run(extras, url, folder):
    arguments, libraries = JOBS[extras]
    run(UV, "venv", "--python", sys.executable, "env", cwd=folder)
    constraints = "--constraint", ROOT / "constraints.txt"
    requirement = f"fedra[{extras}] @ {url}"
    run(UV, "pip", "install", "--python", "env", *constraints, requirement, *libraries, cwd=folder)
    run(*isolated([folder / "env/bin/python", *arguments]), cwd=folder)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("extras", JOBS)
def test_from_the_wheel(extras, wheel, tmp_path):
    install_and_run(extras, wheel, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("extras", JOBS)
def test_from_a_git_url(extras, tmp_path):
    """Installs the last commit, so it does not see changes that are not committed."""
    install_and_run(extras, f"git+file://localhost{ROOT}", tmp_path)


def test_every_extra_has_a_job():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set(",".join(JOBS).split(",")) - {""} == set(project["optional-dependencies"])
