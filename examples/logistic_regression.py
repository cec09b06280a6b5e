"""Logistic regression by Newton's method, across three sites that release only sums.

The gradient and the Hessian are sums over rows, so the coefficients and their standard errors are
those of a fit to the pooled rows. The data is scikit-learn's copy of the Wisconsin breast cancer
set (Wolberg, Street and Mangasarian, 1995).
"""

import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_breast_cancer

import fedra as fd

PREDICTORS = ["mean radius", "mean texture", "mean smoothness"]
COEFFICIENTS = f"float64[{1 + len(PREDICTORS)}]"
ROWS = f"<x=float64[?,{len(PREDICTORS)}],y=float64[?]>"


@fd.tf_computation(COEFFICIENTS, ROWS)
def derivatives(coefficients, rows):
    x = tf.pad(rows.x, [[0, 0], [1, 0]], constant_values=1)
    p = tf.sigmoid(tf.linalg.matvec(x, coefficients))
    score = tf.linalg.matvec(x, rows.y - p, transpose_a=True)
    return {"score": score, "information": tf.einsum("ni,n,nj->ij", x, p * (1 - p), x)}


@fd.federated_computation(f"{COEFFICIENTS}@SERVER", f"{{{ROWS}}}@CLIENTS")
def pooled_derivatives(coefficients, rows):
    return fd.federated_sum(
        fd.federated_map(derivatives, (fd.federated_broadcast(coefficients), rows))
    )


def fit(rows, max_steps=25):
    """The coefficients, with the intercept first, and their standard errors."""
    coefficients = np.zeros(1 + len(PREDICTORS))
    for _ in range(max_steps):
        sums = pooled_derivatives(coefficients, rows)
        step = np.linalg.solve(sums["information"], sums["score"])
        coefficients += step
        if step @ sums["score"] < 1e-18:
            return coefficients, np.sqrt(np.diag(np.linalg.inv(sums["information"])))
    raise RuntimeError("Newton's method did not converge. The classes may be separable.")


def write_site_files(folder, sites):
    cancer = load_breast_cancer()
    table = dict(zip(cancer.feature_names, cancer.data.T, strict=True))
    table["malignant"] = 1 - cancer.target
    files = [Path(folder, f"site-{site}.npz") for site in range(sites)]
    for site, file in enumerate(files):
        np.savez(file, **{name: column[site::sites] for name, column in table.items()})
    return files


with (
    tempfile.TemporaryDirectory() as folder,
    fd.launch_workers(3, data={"biopsies": write_site_files(folder, 3)}) as addresses,
    fd.connect(addresses),
):
    estimates, errors = fit(fd.held("biopsies").select(x=PREDICTORS, y="malignant"))

print(f"{'':16}{'coefficient':>14}{'std. error':>14}")
for name, estimate, error in zip(["intercept", *PREDICTORS], estimates, errors, strict=True):
    print(f"{name:16}{estimate:14.6f}{error:14.6f}")
