"""The errors for TFF names that `fedra.compat.tff` lacks. Each says what to use in Fedra."""

from collections.abc import Callable
from typing import NoReturn

_SAVE = "fedra.save and fedra.load, which take types, computations and values"
_RUNTIMES = "fedra.local(), fedra.connect(addresses) or fedra.listen(address) in a `with` block"
_ASYNC = "`await runtime.call(computation, ...)` on a runtime such as fedra.local()"

# A missing name gets the advice of its longest prefix here.
_EQUIVALENTS = {
    "tff": "the same name in fedra, if it has one",
    "tff.aggregators": "fedra.aggregators",
    "tff.analytics": "fedra.learning.analytics",
    "tff.backends": _RUNTIMES,
    "tff.backends.mapreduce": "fedra inspect, which shows the stages that Fedra plans by itself",
    "tff.backends.native.create_async": _ASYNC,
    "tff.backends.native.set_async": _ASYNC,
    "tff.backends.test.create_async": _ASYNC,
    "tff.backends.test.set_async": _ASYNC,
    "tff.backends.xla": 'fedra.local(backends=["xla"])',
    "tff.federated_collect": "a result of type {T}@CLIENTS, or fedra.federated_aggregate",
    "tff.federated_reduce": "fedra.federated_aggregate",
    "tff.federated_secure_modular_sum": "fedra.federated_secure_sum, and then the remainder",
    "tff.framework": "fedra.executors for executors, and repr(computation) to see a program",
    "tff.framework.deserialize": _SAVE,
    "tff.framework.get_context": _RUNTIMES,
    "tff.framework.serialize": _SAVE,
    "tff.framework.set_default_context": _RUNTIMES,
    "tff.jax": "fedra.jax_computation",
    "tff.learning": "fedra.learning, starting with fedra.learning.fed_avg",
    "tff.program": "fedra.learning.fit, which runs rounds and keeps checkpoints and metrics",
    "tff.simulation": "fedra.ClientData, fedra.learning.partitions and fedra.learning.fit",
    "tff.structure": "plain tuples and dicts, with tf.nest",
    "tff.templates": "tff.templates.IterativeProcess, or fedra.learning.Process",
    "tff.tensorflow": "fedra.tf_computation, which takes tensors and variables as they are",
    "tff.test": "assert with is_assignable_from, is_equivalent_to or == on types",
    "tff.types": "fedra.to_type and the type classes, whose errors are fedra.errors.TypeCheckError",
    "tff.types.deserialize": _SAVE,
    "tff.types.serialize": _SAVE,
}


def getattr_for(module: str) -> Callable[[str], NoReturn]:
    """The `__getattr__` for a module of `fedra.compat.tff`, which raises such an error."""

    def refuse(name: str) -> NoReturn:
        spelled = f"{module.removeprefix('fedra.compat.')}.{name}"
        prefix = max(filter(spelled.startswith, _EQUIVALENTS), key=len)
        raise AttributeError(
            f"Fedra does not cover {spelled}. Use {_EQUIVALENTS[prefix]}. "
            "Fedra's docs/migration.md maps TensorFlow Federated's names."
        )

    return refuse
