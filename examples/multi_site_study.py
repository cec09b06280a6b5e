"""A study at three sites, from their own exports to a paper's tables and figure.

Each site's worker serves its export over mutual TLS, and releases only secure sums. The results go
into the folder `study`, and are compared with those of statsmodels and lifelines on the pooled
rows. It needs the extras plot, stats and tables, and the packages lifelines, openpyxl and
statsmodels.
"""

import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import gbsg2_exports
import lifelines
import numpy as np
import statsmodels.api as sm

import fedra as fd

FEDRA = [sys.executable, "-m", "fedra"]
TERMS = "age + size + np.log(nodes) + C(grade) + treated"
FOLLOW_UP = {"duration": "days", "event": "relapsed"}
GRID = np.arange(0, 2701, 90)


@contextlib.contextmanager
def three_sites(folder):
    """What the sites do, each on its own machine. Gives a runtime that is connected to them."""
    flags, keys = gbsg2_exports.write(folder), folder / "keys"
    parties = ["--driver=hub", *(f"--worker={site}" for site in flags)]
    subprocess.run([*FEDRA, "certs", keys, *parties], check=True, stdout=subprocess.DEVNULL)
    with contextlib.ExitStack() as stack:
        workers = []
        for site, own in flags.items():
            policy = ["--release=secure-sums", "--min-rows=20", f"--credentials={keys / site}"]
            command = [*FEDRA, "worker", "--listen=127.0.0.1:0", "--log-level=warning", *policy]
            worker = subprocess.Popen([*command, *own], stdout=subprocess.PIPE, text=True)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.terminate)
        addresses = [worker.stdout.readline().split()[-1] for worker in workers]
        with fd.connect(addresses, credentials=keys / "hub") as runtime:
            yield runtime


def study():
    """What the driver does."""
    patients = fd.held("patients")
    print(patients.schema(), end="\n\n")
    patients = patients.declare(entered="date", seen="date")
    patients = patients.derive("days", lambda entered, seen: seen - entered)
    return {
        "baseline": fd.stats.table1(patients, ["age", "size", "nodes", "grade"], by="treated"),
        "logistic": fd.stats.glm(f"relapsed ~ {TERMS}", patients, family="binomial"),
        "cox": fd.stats.cox(TERMS, patients, **FOLLOW_UP),
        "curves": fd.stats.kaplan_meier(patients, **FOLLOW_UP, times=GRID, by="treated"),
    }


def differences_from_pooled(results):
    """For each result, its largest relative difference from that of the pooled rows."""
    rows = gbsg2_exports.trial()
    logistic = sm.Logit.from_formula(f"relapsed ~ {TERMS}", rows).fit(disp=False)
    cox = sm.PHReg.from_formula(f"days ~ {TERMS}", rows, "relapsed", strata="site", ties="efron")
    names, cox = cox.exog_names, cox.fit()
    pairs = {
        name: [(results[name].params[terms], fit.params), (results[name].bse[terms], fit.bse)]
        for name, terms, fit in [("logistic", logistic.params.index, logistic), ("cox", names, cox)]
    } | {"baseline": [], "curves": []}
    for arm, own in rows.groupby("treated"):
        numbers = results["baseline"].numbers[arm]
        for column in ("age", "size", "nodes"):
            pairs["baseline"].append((numbers[column], own[column].agg(["count", "mean", "std"])))
        counts = numbers["grade"].xs("count", level="statistic")
        pairs["baseline"].append((counts, own["grade"].value_counts().sort_index()))
        on_grid = GRID[np.searchsorted(GRID, own["days"])]
        curve = lifelines.KaplanMeierFitter().fit(on_grid, own["relapsed"]).predict(GRID)
        pairs["curves"].append((results["curves"].surv_prob[arm], curve))
    return {
        name: max(
            np.abs(np.array(ours) / np.array(pooled) - 1).max() for ours, pooled in pairs[name]
        )
        for name in results
    }


with tempfile.TemporaryDirectory() as scratch, three_sites(Path(scratch)):
    results = study()

output = Path("study")
output.mkdir(exist_ok=True)
for name, result in results.items():
    result.to_csv(output / f"{name}.csv")
results["curves"].plot(output / "curves.png")
print(results["baseline"], results["logistic"], results["cox"], sep="\n\n", end="\n\n")
for name, difference in differences_from_pooled(results).items():
    print(f"{name}: differs from the pooled result by {difference:.0e}")
