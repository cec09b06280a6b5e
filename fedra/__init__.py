"""Fedra: a typed runtime for federated computation."""

import os
from typing import TYPE_CHECKING, Any

from fedra import errors, imports
from fedra.data.site_functions.client_keyed import client_seeds
from fedra.data.tables import derivations
from fedra.language import calling, operators
from fedra.language.computation import Computation
from fedra.language.decorators import (
    array_computation,
    federated_computation,
    jax_computation,
    tf_computation,
    torch_computation,
)
from fedra.language.operators import *  # noqa: F403 - it lists them
from fedra.types import (
    CLIENTS,
    SERVER,
    AbstractType,
    FederatedType,
    FunctionType,
    PlacementType,
    SequenceType,
    StructType,
    TensorType,
    Type,
    to_type,
)
from fedra.version import __version__

if TYPE_CHECKING:
    from fedra import aggregators, backends, compiler, executors, graph, learning, stats
    from fedra.compat.saved.loading import load_tff
    from fedra.data.client_data import ClientData
    from fedra.language.held import held
    from fedra.language.models import from_model
    from fedra.language.state import ClientState
    from fedra.language.storage import dumps, load, loads, save
    from fedra.runtime.cluster import on_ray
    from fedra.runtime.launching import launch_workers
    from fedra.runtime.runtime import Runtime
    from fedra.runtime.stacks import connect, listen, local

__all__ = [
    "CLIENTS",
    "SERVER",
    "AbstractType",
    "ClientData",
    "ClientState",
    "Computation",
    "FederatedType",
    "FunctionType",
    "PlacementType",
    "Runtime",
    "SequenceType",
    "StructType",
    "TensorType",
    "Type",
    "__version__",
    "aggregators",
    "array_computation",
    "backends",
    "client_seeds",
    "compiler",
    "connect",
    "dumps",
    "errors",
    "executors",
    "federated_computation",
    "from_model",
    "graph",
    "held",
    "jax_computation",
    "launch_workers",
    "learning",
    "listen",
    "load",
    "load_tff",
    "loads",
    "local",
    "on_ray",
    "save",
    "stats",
    "tf_computation",
    "to_type",
    "torch_computation",
]
__all__ += operators.__all__

# These names are slow to import, so `__getattr__` imports each on first use. A public name that is
# neither imported above nor listed here is a subpackage, which is imported on first use too.
_MODULE_OF = {
    **dict.fromkeys(["dumps", "load", "loads", "save"], "language.storage"),
    **dict.fromkeys(["connect", "listen", "local"], "runtime.stacks"),
    "from_model": "language.models",
    "load_tff": "compat.saved.loading",
    "ClientData": "data.client_data",
    "ClientState": "language.state",
    "held": "language.held",
    "launch_workers": "runtime.launching",
    "on_ray": "runtime.cluster",
    "Runtime": "runtime.runtime",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fedra' has no attribute {name!r}")
    if name in _MODULE_OF:
        found = getattr(imports.import_module(f"fedra.{_MODULE_OF[name]}"), name)
    else:
        found = imports.import_module(f"fedra.{name}")
    return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return __all__


# A computation that is called outside any runtime runs on a default one. The language is a layer
# below the runtimes and cannot import them, so the two are connected here.
calling.install_default_runner(
    lambda: imports.import_module("fedra.runtime.stacks").default(os.getpid())
)
# Likewise, a view needs the language and a backend for the leaves of its derived columns.
derivations.install_leaves(lambda: imports.import_module("fedra.language.derivations"))
