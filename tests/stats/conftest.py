"""The GBSG2 trial, as lifelines has it, with some more columns and divided among three sites."""

import contextlib

import numpy as np
import pytest
from lifelines.datasets import load_gbsg2

import fedra as fd
from tests.support.workers import Worker


@pytest.fixture(scope="session")
def pooled():
    names = {"horTh": "treated", "tgrade": "grade", "time": "days", "cens": "relapsed"}
    frame, random = load_gbsg2().rename(columns=names), np.random.default_rng(0)
    size = len(frame)
    # The last site has no tumour of grade I, and no value at all for the BMI.
    frame["site"] = np.where(frame["grade"] == "I", frame.index % 2, frame.index % 3)
    is_measured = (random.random(size) < 0.9) & (frame["site"] < 2)
    frame["bmi"] = np.where(is_measured, random.normal(25, 4, size).round(1), np.nan)
    frame["year"] = random.integers(1984, 1990, size)
    frame["stamp"] = 1e9 + random.normal(size=size)
    frame["months"] = frame["days"] // 30 + 1
    frame["weight"] = random.uniform(0.5, 2, size)
    frame["copies"] = random.integers(1, 4, size)
    frame["share"] = random.binomial(frame["copies"], 0.3) / frame["copies"]
    return frame


@pytest.fixture(scope="session")
def patients(pooled):
    return fd.ClientData.from_columns(pooled, client_column="site")


@pytest.fixture(scope="session")
def secure_sites(pooled, tmp_path_factory):
    """Three workers that release only secure sums, and that each spell their file differently."""
    folder = tmp_path_factory.mktemp("trial")
    first, second, third = (own for _, own in pooled.groupby("site"))
    first.to_csv(folder / "0.csv", index=False)
    shouting = second.assign(treated=second["treated"].str.upper(), year=second["year"] * 1.0)
    shouting.rename(columns=str.title).to_csv(folder / "1.csv", index=False, sep=";", decimal=",")
    third = third.assign(treated=" " + third["treated"], bmi=third["bmi"].astype("string"))
    third.to_parquet(folder / "2.parquet", index=False)
    with contextlib.ExitStack() as stack:
        workers = []
        for path in sorted(folder.iterdir()):
            flags = f"--data=patients={path}", f"--audit-log={path}.jsonl", "--threads=1"
            workers.append(stack.enter_context(Worker(*flags, "--release=secure-sums")))
            workers[-1].audit = folder / f"{path.name}.jsonl"
        yield [worker.ready() for worker in workers]


@pytest.fixture
def held(secure_sites):
    with fd.connect([worker.address for worker in secure_sites]):
        yield fd.held("patients")


@pytest.fixture(params=["patients", "held"])
def either(request):
    """The patients in this process, and then at the sites."""
    return request.getfixturevalue(request.param)
