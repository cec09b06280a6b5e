import gc
import importlib
import os
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
pytest.register_assert_rewrite("tests.support")

import fedra as fd  # noqa: E402 - the libraries read their log levels on import
from tests.support.workers import forked_workers  # noqa: E402

# Importing this module adds TensorFlow Federated's methods to the core's types, and the core must
# not come to depend on them. Python imports it only once, so doing that here, without the methods,
# keeps them out of the whole run. A fixture in `compat/conftest.py` adds them for one test.
with mock.patch("fedra.compat.type_methods.install"):
    importlib.import_module("fedra.compat.tff")

pytest_plugins = ["tests.support.isolation", "tests.support.sites", "tests.support.skips"]

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full garbage collection visits all of TensorFlow, Keras and JAX.


@pytest.fixture(scope="session")
def addresses():
    """Two real workers with no data of their own, for tests that leave them unharmed."""
    with forked_workers(2) as launched:
        yield launched


@pytest.fixture(scope="session")
def _two_workers(addresses):
    runtime = fd.connect(addresses)
    yield runtime
    runtime.close()


@pytest.fixture
def remote(_two_workers):
    """Makes the test's calls run on two workers."""
    with _two_workers.with_options() as runtime:
        yield runtime


@pytest.fixture(params=["fused", "general", "workers"])
def anywhere(request):
    """Runs the test in this process by each path, and then on two workers."""
    if request.param == "workers":
        yield request.getfixturevalue("remote")
    else:
        with fd.local(
            backends=fd.backends.TensorFlow(fuse=request.param == "fused"), threads=2
        ) as runtime:
            yield runtime
