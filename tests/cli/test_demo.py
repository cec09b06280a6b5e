import re
import subprocess

from tests.support.workers import FEDRA


def test_the_demo_trains_a_good_classifier_on_two_workers():
    done = subprocess.run([*FEDRA, "demo"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "Starting 2 workers" in done.stdout
    assert "Round 30/30" in done.stderr
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", done.stdout)[1]) > 93
