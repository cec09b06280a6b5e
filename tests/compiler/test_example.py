"""The whole path: training, calibration and scoring of the int8 file, all at two workers."""

import re
import runpy
import subprocess
from pathlib import Path

import pytest

from tests.backends.models import needs
from tests.support import forks

EXAMPLES = Path(__file__).parents[2] / "examples"
# Opacus installs a package named `examples`, which hides this folder from `import`.
DATA_FOLDER = runpy.run_path(EXAMPLES / "fashion_mnist.py")["FOLDER"]

pytestmark = pytest.mark.skipif(not DATA_FOLDER.is_dir(), reason="Fashion-MNIST is not installed")


def check_example(script, arguments, least_accuracy, backend, suffix, folder):
    command = [forks.python(), EXAMPLES / script, f"--out={folder}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    exact, small = re.findall(r"accuracy ([\d.]+)%, with (.*)", done.stdout)
    assert float(exact[0]) > least_accuracy
    assert abs(float(exact[0]) - float(small[0])) < 1
    assert backend in small[1]
    sizes = [(folder / name).with_suffix(suffix).stat().st_size for name in ("int8", "float32")]
    assert sizes[0] * 3 <= sizes[1]


@pytest.mark.parametrize(
    ("arguments", "least_accuracy"),
    [
        (["--rounds=6", "--examples=4000"], 50),
        pytest.param([], 78, marks=[pytest.mark.slow, pytest.mark.timeout(1200)]),
    ],
    ids=["short", "full"],
)
def test_int8_is_a_third_of_the_size_and_within_a_point(arguments, least_accuracy, tmp_path):
    check_example("int8_on_workers.py", arguments, least_accuracy, "litert", ".tflite", tmp_path)


@needs("executorch")
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_resnet_of_pytorch_is_a_third_of_the_size_and_within_a_point(tmp_path):
    check_example("torch_int8_on_workers.py", [], 80, "executorch", ".pte", tmp_path)
