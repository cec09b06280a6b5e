"""Fixtures for workers that each hold a small table of patients."""

import pytest

import fedra as fd
from tests.support.workers import Worker

ROWS = {
    "east": [(1, 30, 20.5, "no"), (1, 40, None, "yes"), (2, 50, 22.5, "no"), (3, 61, 23.5, "no")],
    "west": [(4, 70, 24.5, "yes"), (5, 987654321, 25.5, "Confidential"), (5, 90, 26.5, "no")],
}


@pytest.fixture(scope="session")
def site_files(tmp_path_factory):
    """Each site's patients, and all of them pooled. The sites save their files differently."""
    folder = tmp_path_factory.mktemp("sites")
    layouts = {"east": ("ward,age,bmi,smoker", ","), "west": ("\ufeffWard;Age;BMI;Smoker", ";")}
    for name, rows in {**ROWS, "pooled": ROWS["east"] + ROWS["west"]}.items():
        header, delimiter = layouts.get(name, layouts["east"])
        lines = [
            delimiter.join("" if field is None else str(field) for field in row) for row in rows
        ]
        (folder / f"{name}.csv").write_text("\n".join([header, *lines]), "utf-8")
    return {path.stem: path for path in folder.iterdir()}


@pytest.fixture(scope="session")
def start_site(site_files):
    def start(name, *arguments):
        data = f"--data=patients={site_files[name]}"
        return Worker("--name", name, data, "--client-column=ward", "--threads=1", *arguments)

    return start


@pytest.fixture(scope="session")
def sites(start_site, tmp_path_factory):
    """Two workers with the default policy, for tests that leave them unharmed."""
    audit = tmp_path_factory.mktemp("audit") / "west.jsonl"
    with start_site("east") as east, start_site("west", "--audit-log", audit) as west:
        west.audit = audit
        yield east.ready(), west.ready()


@pytest.fixture
def at_sites(sites):
    with fd.connect([site.address for site in sites]) as runtime:
        yield runtime
