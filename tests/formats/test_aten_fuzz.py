"""No PyTorch graph or index crashes a worker, or has it read or write outside its tensors."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs the limits of Linux.")

_ENVIRONMENT = {
    # With its cache of small blocks, glibc would not fill all new memory when it is asked to.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0",
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
}


@pytest.mark.parametrize(
    ("first", "count"),
    [
        (0, 2000),
        pytest.param(100_000, 200_000, marks=[pytest.mark.slow, pytest.mark.timeout(3600)]),
    ],
    ids=["quick", "long"],
)
def test_mutated_graphs_give_results_or_are_refused(first, count):
    command = [sys.executable, "-m", "tests.formats.aten_fuzzing.campaign", str(first), str(count)]
    done = subprocess.run(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | _ENVIRONMENT,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    assert report["uncovered"] == [], "Each allowed op needs a valid call in corpus.py."
    assert report["findings"] == []
    assert min(report["results"], report["refusals"]) > count / 5
