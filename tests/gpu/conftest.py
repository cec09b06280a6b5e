"""With FEDRA_TEST_GPU set, as by `make test-gpu`, these tests run on the visible GPUs.

Otherwise two CPU devices that copy their values stand in for them. Nothing here needs TensorFlow.
"""

import logging
import os

import pytest

IS_REAL = bool(os.environ.get("FEDRA_TEST_GPU"))
# JAX would otherwise take most of the memory that PyTorch needs too.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def torch_backend():
    return "torch:device=cuda" if IS_REAL else "torch:device=cpu:0+cpu:1:zero_copy=false"


@pytest.fixture
def xla_backend():
    return "xla:device=cuda" if IS_REAL else "xla:zero_copy=false"


@pytest.fixture
def copies(caplog):
    """Gives the copies since it was last asked, as `(bytes, source, destination)`."""
    caplog.set_level(logging.DEBUG, "fedra.transfers")

    def since_last():
        found = [record.args for record in caplog.records if record.name == "fedra.transfers"]
        caplog.clear()
        return found

    return since_last
