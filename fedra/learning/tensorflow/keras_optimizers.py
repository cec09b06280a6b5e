"""Finds the built-in optimizer whose steps are exactly a Keras optimizer's, on the driver."""

from collections.abc import Callable
from typing import Any

import keras

from fedra.learning.optimizers import Optimizer, adagrad, adam, sgd

_KERAS_EQUIVALENTS: dict[type, tuple[Callable[..., Optimizer], tuple[str, ...]]] = {
    keras.optimizers.SGD: (sgd, ("momentum", "nesterov")),
    keras.optimizers.Adam: (adam, ("beta_1", "beta_2", "epsilon")),
    keras.optimizers.Adagrad: (adagrad, ("initial_accumulator_value", "epsilon")),
}


def equivalent_of(optimizer: Any) -> Optimizer | None:
    """It gives None for a class that has no equivalent, and refuses settings that have none."""
    if type(optimizer) not in _KERAS_EQUIVALENTS:
        return None
    make, names = _KERAS_EQUIVALENTS[type(optimizer)]
    config, defaults = optimizer.get_config(), type(optimizer)().get_config()
    if isinstance(config["learning_rate"], dict):
        raise TypeError(
            "A Keras optimizer's schedule counts steps, but schedules here count rounds. "
            f"Pass fd.learning.{make.__name__}(schedule) instead."
        )
    understood = {"name", "learning_rate", *names}
    others = [key for key in defaults if key not in understood and config[key] != defaults[key]]
    if others:
        raise TypeError(
            f"Keras's {others[0]} has no equal here. Pass fd.learning.{make.__name__}(...) "
            "instead, or subclass fd.learning.Optimizer."
        )
    return make(config["learning_rate"], **{name: config[name] for name in names})
