"""What the wheel and the sdist hold. `make check-wheel` also installs and runs the wheel."""

import shlex
import tarfile
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from fedra import extras

ROOT = Path(__file__).parents[2]
PACKAGE = {
    str(file.relative_to(ROOT))
    for file in (ROOT / "fedra").rglob("*")
    if file.is_file() and "__pycache__" not in file.parts
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    (built,) = WheelBuilder(str(ROOT)).build(
        directory=tmp_path_factory.mktemp("dist"), versions=["standard"]
    )
    return Path(built)


def test_the_wheel_is_pure_and_holds_the_whole_package_and_no_more(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    names = set(zipfile.ZipFile(wheel).namelist())
    assert {name for name in names if ".dist-info/" not in name} == PACKAGE
    assert any(name.endswith("/licenses/LICENSE") for name in names)
    assert names >= {
        "fedra/py.typed",
        "fedra/serialization/worker.proto",
        "fedra/backends/edge/capabilities/litert.yaml",
    }


def test_the_sdist_holds_what_building_and_testing_need(tmp_path):
    (built,) = SdistBuilder(str(ROOT)).build(directory=tmp_path)
    with tarfile.open(built) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= PACKAGE | {"pyproject.toml", "LICENSE", "README.md", "tests/conftest.py"}
    assert not [name for name in names if name.startswith((".venv/", "build/"))]


def test_a_missing_extra_names_its_own_packages(wheel, monkeypatch):
    (installed,) = metadata.distributions(path=[str(wheel)])
    monkeypatch.setattr(metadata, "requires", lambda _: installed.requires)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra, declared in project["optional-dependencies"].items():
        with pytest.raises(ModuleNotFoundError, match="Flying needs no_such_library") as error:
            extras.require("no_such_library.part", extra=extra, purpose="Flying")
        command = shlex.split(str(error.value).partition("with: ")[2])
        assert command[:2] == ["pip", "install"]
        # The metadata sorts the bounds of a requirement.
        assert sorted(map(sorted, command[2:])) == sorted(map(sorted, declared))


def test_without_metadata_it_names_the_clone(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda _: metadata.distribution("not-installed"))
    assert extras.how_to_install("plot").endswith("from a clone, with: pip install '.[plot]'")
