"""Everything in `examples/` runs."""

import os
import re
import subprocess
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pytest

from tests.support import forks

EXAMPLES = Path(__file__).parents[2] / "examples"
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST_DIR", "/usr/share/datasets/fashion-mnist"))


def printed_by(name, *arguments, cwd):
    command = [forks.python(), EXAMPLES / name, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_example_is_run_by_a_test_or_imported_by_another():
    tests = "".join(file.read_text() for file in Path(__file__).parents[1].rglob("test_*.py"))
    files = [*EXAMPLES.rglob("*.py"), *EXAMPLES.glob("*.ipynb")]
    imported = re.findall(r"(?m)^import (\w+)$", "".join(file.read_text() for file in files))
    assert [f.name for f in files if f.name not in tests and f.stem not in imported] == []


def test_logistic_regression_is_that_of_the_pooled_rows(tmp_path):
    from sklearn.datasets import load_breast_cancer
    from sklearn.linear_model import LogisticRegression

    rows = printed_by("logistic_regression.py", cwd=tmp_path).splitlines()[1:]
    x, benign = load_breast_cancer(return_X_y=True)
    pooled = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-12)
    pooled.fit(x[:, [0, 1, 4]], 1 - benign)
    estimates = [float(row.split()[-2]) for row in rows]
    np.testing.assert_allclose(estimates, [*pooled.intercept_, *pooled.coef_[0]], rtol=1e-5)
    design = np.column_stack([np.ones(len(x)), x[:, [0, 1, 4]]])
    variances = pooled.predict_proba(design[:, 1:]).prod(axis=1)
    errors = np.sqrt(np.diag(np.linalg.inv(design.T * variances @ design)))
    np.testing.assert_allclose([float(row.split()[-1]) for row in rows], errors, rtol=1e-4)


def test_the_study_goes_from_three_exports_to_the_pooled_results(tmp_path):
    printed = printed_by("multi_site_study.py", cwd=tmp_path)
    differences = dict(re.findall(r"(\w+): differs from the pooled result by (\S+)", printed))
    assert list(differences) == ["baseline", "logistic", "cox", "curves"]
    assert all(float(difference) < 1e-6 for difference in differences.values())
    assert "n,,686,440,246," in (tmp_path / "study" / "baseline.csv").read_text()
    assert "299 events" in printed
    assert (tmp_path / "study" / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_ditto_gives_each_client_a_better_model_than_the_global_one(tmp_path):
    accuracies = re.findall(r"global (\d+)%, personal (\d+)%", printed_by("ditto.py", cwd=tmp_path))
    assert [int(personal) > int(shared) for shared, personal in accuracies] == [True] * 5


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_niid_bench_writes_its_results(tmp_path):
    options = ["--rounds=2", "--local-epochs=1", "--examples=600"]
    printed = printed_by("niid_bench.py", "dirichlet", *options, cwd=tmp_path)
    assert re.search(r"Best test accuracy: [\d.]+%, in round [12]", printed)
    assert len((tmp_path / "niid_bench" / "dirichlet.csv").read_text().splitlines()) == 3
    assert (tmp_path / "niid_bench" / "dirichlet.png").read_bytes().startswith(b"\x89PNG")


def test_the_notebook_runs_in_a_kernel_and_shows_a_diagram(tmp_path):
    notebook = nbformat.read(EXAMPLES / "tour.ipynb", as_version=4)
    nbformat.validate(notebook)
    with forks.as_executable():
        nbclient.execute(notebook, cwd=str(tmp_path), timeout=280)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    (shown,) = (output.data["text/html"] for output in outputs if "data" in output)
    assert "({float32[?]}@CLIENTS -&gt; &lt;mean=float32@SERVER,variance=" in shown
    assert re.search("summarize.*stage.*mean_square", shown)
    printed = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert printed.count("variance 12.67") == 3


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_resnet_50_learns_on_two_workers(tmp_path):
    printed = printed_by("resnet_on_workers.py", "--rounds=3", "--examples=512", cwd=tmp_path)
    first, second, third = map(float, re.findall(r"loss ([\d.]+)", printed))
    assert first > second > third
