"""An environment for each peer, and a way to take a measurement in one."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
PEERS = {
    "fedjax": ["fedjax==0.0.17", "jax==0.10.2"],
    "tff": ["tensorflow-federated==0.87.0"],
    "pfl": ["pfl[tf]==0.6.0"],
    "flower": ["flwr[simulation]==1.42.0", "tensorflow-cpu"],
    "pfl_torch": ["pfl==0.6.0", "torch==2.13.0"],
    "flower_torch": ["flwr[simulation]==1.42.0", "torch==2.13.0"],
}
# The jaxlib that TensorFlow Federated pins is no longer published.
_OVERRIDES = {"tff": "jax==0.4.18\njaxlib==0.4.18\n"}
_VARIABLES = {
    "pfl": {"TF_USE_LEGACY_KERAS": "1"},
    # The trials get the kernels that Fedra chooses, also where TensorFlow would not choose them.
    **{trial: {"TF_ENABLE_ONEDNN_OPTS": "1"} for trial in ("trial", "padded_trial")},
}
_NO_TELEMETRY = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "NO_GCE_CHECK": "true",
}


def python_of(system):
    """Sets a peer's environment up if need be."""
    if system not in PEERS:
        return sys.executable
    folder = ROOT / "build" / "peers" / system
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text().split() != PEERS[system]:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--python=3.11", folder], check=True)
        (folder / "overrides.txt").write_text(_OVERRIDES.get(system, ""))
        options = ["--python", python, "--override", folder / "overrides.txt"]
        subprocess.run([*uv, "pip", "install", *options, *PEERS[system]], check=True)
        installed.write_text("\n".join(PEERS[system]))
    return python


def measure(system, job, **options):
    """The figures of a job, and the arrays that it computed."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [system, job, folder, *(f"{name}={value}" for name, value in options.items())]
        run(python_of(system), "benchmarks.measure", *arguments, variables=_VARIABLES.get(system))
        with np.load(Path(folder, "arrays.npz")) as arrays:
            return json.loads(Path(folder, "figures.json").read_text()), list(arrays.values())


def measure_in_turns(job, systems):
    """Measures several systems, which hand the machine on after each round.

    A shared host's speed changes within seconds. This way, it changes for all of them alike.
    """
    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(len(systems)) as pool:
        results = pool.map(lambda x: measure(job=job, lock=lock.name, **x), systems.values())
        return dict(zip(systems, results, strict=True))


def run(python, module, *arguments, variables=None):
    """What a module prints. Whatever it leaves running is ended, so as not to slow the next."""
    environment = os.environ | _NO_TELEMETRY | (variables or {}) | {"PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [python, "-m", module, *map(str, arguments)],
            stdout=output,
            stderr=log,
            env=environment,
            start_new_session=True,
        )
        try:
            status = process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        log.seek(0)
        if status:
            raise RuntimeError(f"{module} failed with {arguments}:\n{log.read()[-3000:]}")
        return output.read()
