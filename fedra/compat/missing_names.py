"""The errors for TFF names that `fedra.compat.tff` lacks. Each says what to use in Fedra."""

from collections.abc import Callable
from typing import NoReturn

_SAVE = "fedra.save and fedra.load, which take types, computations and values"
_RUNTIMES = "fedra.local(), fedra.connect(addresses) or fedra.listen(address) in a `with` block"
_ASYNC = "`await runtime.call(computation, ...)` on a runtime such as fedra.local()"
_SECURE = "fedra.learning.fed_avg with fedra.aggregators.secure_mean, or fedra.federated_secure_sum"
_QUANTIZED = "fedra.learning.fed_avg with fedra.aggregators.quantized"
_KERAS_FILES = "ModelWeights.assign_weights_to, and Keras's own files"

# A missing name gets the advice of its longest prefix here.
_EQUIVALENTS = {
    "tff": "the same name in fedra, if it has one",
    "tff.aggregators": "fedra.aggregators",
    "tff.aggregators.DifferentiallyPrivateFactory": "its gaussian_fixed or gaussian_adaptive",
    "tff.aggregators.EncodedSumFactory": _QUANTIZED,
    "tff.aggregators.PrivateQuantileEstimationProcess": "its no_noise",
    "tff.aggregators.Secure": _SECURE,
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
    "tff.learning.ModelWeights": "tff.learning.models.ModelWeights",
    "tff.learning.algorithms": "fedra.learning.Process, or templates.compose_learning_process",
    "tff.learning.algorithms.build_weighted_fed_avg_with": "a process's set_hparams in each round",
    "tff.learning.build_federated_averaging": "tff.learning.algorithms.build_weighted_fed_avg",
    "tff.learning.build_federated_evaluation": "tff.learning.algorithms.build_fed_eval",
    "tff.learning.compression_aggregator": _QUANTIZED,
    "tff.learning.ddp_secure_aggregator": _SECURE,
    "tff.learning.from_keras_model": "tff.learning.models.from_keras_model",
    "tff.learning.metrics.secure": _SECURE,
    "tff.learning.models.load": _KERAS_FILES,
    "tff.learning.models.save": _KERAS_FILES,
    "tff.learning.optimizers": "a subclass of tff.learning.optimizers.Optimizer",
    "tff.learning.secure_aggregator": _SECURE,
    "tff.program": "fedra.learning.fit, which runs rounds and keeps checkpoints and metrics",
    "tff.simulation": "fedra.ClientData, fedra.learning.partitions and fedra.learning.fit",
    "tff.simulation.datasets": "its SqlClientData, or ClientData.from_clients_and_tf_fn",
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
        raise AttributeError(_message(f"{module.removeprefix('fedra.compat.')}.{name}"))

    return refuse


class Missing:
    """An attribute of a class in one of TFF's modules. Reading it raises such an error."""

    def __init__(self, module: str) -> None:
        self._spelled = module

    def __set_name__(self, owner: type, name: str) -> None:
        self._spelled += f".{owner.__name__}.{name}"

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(_message(self._spelled))


def refusal(spelled: str) -> NotImplementedError:
    """The error for a way to call a name, such as `tff.aggregators.Factory(query)`."""
    return NotImplementedError(_message(spelled))


def _message(spelled: str) -> str:
    prefix = max(filter(spelled.startswith, _EQUIVALENTS), key=len)
    return (
        f"Fedra does not cover {spelled}. Use {_EQUIVALENTS[prefix]}. "
        "Fedra's docs/migration.md maps TensorFlow Federated's names."
    )
