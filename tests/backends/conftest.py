import subprocess
import sys

import pytest

from tests.backends.models import SAMPLES


@pytest.fixture(scope="session")
def _plugin_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install = ["install", "--no-index", "--no-build-isolation", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", *install, SAMPLES / "plugin"], check=True)
    return folder


@pytest.fixture
def plugin(_plugin_folder, monkeypatch):
    """Installs a separate package that offers the backends `eager` and `broken`."""
    monkeypatch.syspath_prepend(_plugin_folder)
