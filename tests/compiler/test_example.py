"""The whole path: training, calibration and scoring of the int8 file, all at two workers."""

import re
import subprocess
from pathlib import Path

import pytest

from examples import fashion_mnist
from tests.support import forks

EXAMPLE = Path(__file__).parents[2] / "examples/int8_on_workers.py"


@pytest.mark.skipif(not fashion_mnist.FOLDER.is_dir(), reason="Fashion-MNIST is not installed")
@pytest.mark.parametrize(
    ("arguments", "least_accuracy"),
    [
        (["--rounds=6", "--examples=4000"], 50),
        pytest.param([], 78, marks=[pytest.mark.slow, pytest.mark.timeout(1200)]),
    ],
    ids=["short", "full"],
)
def test_int8_is_a_third_of_the_size_and_within_a_point(arguments, least_accuracy, tmp_path):
    command = [forks.python(), EXAMPLE, f"--out={tmp_path}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    exact, small = re.findall(r"accuracy ([\d.]+)%, with (.*)", done.stdout)
    assert float(exact[0]) > least_accuracy
    assert abs(float(exact[0]) - float(small[0])) < 1
    assert "litert" in small[1]
    assert (tmp_path / "int8.tflite").stat().st_size * 3 <= (
        tmp_path / "float32.tflite"
    ).stat().st_size
