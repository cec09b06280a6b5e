"""A program that is all array code loads no framework, at the driver or at a worker."""

import contextlib
import json
import subprocess
import sys

import numpy as np
import pytest

from tests.support.workers import run_python

# A forked worker would have TensorFlow already. This one says what it has when it is asked.
WORKER = """
import sys, threading

def report():
    sys.stdin.readline()
    print(sorted({"jax", "keras", "tensorflow", "torch"} & set(sys.modules)), flush=True)

threading.Thread(target=report, daemon=True).start()
import fedra.__main__
"""

DRIVER = """
    import json, sys
    import numpy as np
    import fedra as fd
    from fedra import aggregators
    from fedra.learning import analytics

    def aggregated(aggregator, costs):
        @fd.federated_computation("{float64[?]}@CLIENTS", "uint64[?]@SERVER", "{int64[2]}@CLIENTS")
        def once(rows, entropy, seeds):
            totals = fd.federated_map(lambda x: x.__array_namespace__().sum(x), rows)
            state = fd.federated_value(aggregator.initialize(), fd.SERVER)
            return aggregator(state, totals, seeds=seeds, entropy=entropy).result

        entropy = aggregator.entropy(aggregator.initialize(), fd.to_type("float64"))
        return float(once(costs, entropy, fd.client_seeds(0)))

    private = aggregators.differentially_private(
        noise_multiplier=1e-6, clip_norm=100.0, population=4, insecure_seed=0
    )
    with fd.connect(sys.argv[1:]):
        costs = fd.held("visits").select("cost")
        results = {
            "rows": int(analytics.count(costs)["rows"]),
            "mean": float(analytics.mean_and_variance(costs)["mean"]),
            "bins": int(analytics.histogram([0, 5, 20])(costs)["counts"][0]),
            "largest": float(analytics.quantiles([1], exchanges=8)(costs)[0]),
            "clipped": aggregated(aggregators.drop_non_finite(aggregators.clipping(5.0)), costs),
            "quantized": aggregated(aggregators.quantized(8), costs),
            "secure": aggregated(aggregators.secure_mean(100.0), costs),
            "private": aggregated(private, costs),
        }
    print(json.dumps(results))
    print(sorted({"jax", "keras", "tensorflow", "torch"} & set(sys.modules)))
"""


@contextlib.contextmanager
def site(file):
    options = "--listen=127.0.0.1:0", f"--data=visits={file}", "--client-column=ward"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WORKER, "worker", *options], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def test_analytics_and_aggregators_import_no_framework(tmp_path):
    np.savez(tmp_path / "east.npz", ward=[1, 1, 2], cost=[1.0, 2.0, 6.0])
    np.savez(tmp_path / "west.npz", ward=[3, 4], cost=[7.0, 8.0])
    with site(tmp_path / "east.npz") as east, site(tmp_path / "west.npz") as west:
        addresses = [worker.stdout.readline().split()[-1] for worker in (east, west)]
        results, at_driver = run_python(DRIVER, *addresses).splitlines()
        statistics = {"rows": 5, "mean": 4.8, "bins": 2, "largest": 8}
        means = {"clipped": 4.5, "quantized": 6, "secure": 6, "private": 6}
        assert json.loads(results) == pytest.approx(statistics | means, abs=1e-3)
        assert at_driver == "[]"
        for worker in (east, west):
            print(file=worker.stdin, flush=True)
            assert worker.stdout.readline() == "[]\n"


def test_bfloat16_is_imported_only_when_it_is_used():
    code = """
        import sys, fedra
        from fedra.arrays import namespace as xp
        print(xp.finfo(xp.float16).bits, "ml_dtypes" in sys.modules, xp.finfo(xp.bfloat16).eps)
    """
    assert run_python(code).split() == ["16", "False", "0.0078125"]
