"""Finds the built-in optimizer whose steps are exactly a Keras optimizer's, on the driver."""

import functools
from collections.abc import Callable
from typing import Any

import keras

from fedra.learning.model import Model
from fedra.learning.optimizers import Decayed, Optimizer, adagrad, adam, sgd
from fedra.learning.tensorflow.keras_model import KerasModel
from fedra.learning.transforms import chain, clip_by_norm, clip_by_value

_KERAS_EQUIVALENTS: dict[type, tuple[Callable[..., Optimizer], tuple[str, ...]]] = {
    keras.optimizers.SGD: (sgd, ("momentum", "nesterov")),
    keras.optimizers.Adam: (adam, ("beta_1", "beta_2", "epsilon")),
    keras.optimizers.AdamW: (adam, ("beta_1", "beta_2", "epsilon")),
    keras.optimizers.Adagrad: (adagrad, ("initial_accumulator_value", "epsilon")),
}
_CLIPPINGS: dict[str, Callable[[float], Any]] = {
    "clipnorm": functools.partial(clip_by_norm, each=True),
    "global_clipnorm": clip_by_norm,
    "clipvalue": clip_by_value,
}


def equivalent_of(optimizer: Any, model: Model) -> Optimizer | None:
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
    understood = {"name", "learning_rate", "weight_decay", *_CLIPPINGS, *names}
    others = [key for key in defaults if key not in understood and config[key] != defaults[key]]
    if others:
        raise TypeError(
            f"Keras's {others[0]} has no equal here. Pass fd.learning.{make.__name__}(...) "
            "instead, or subclass fd.learning.Optimizer."
        )
    equivalent = make(rate := config["learning_rate"], **{name: config[name] for name in names})
    if config["weight_decay"]:
        equivalent = Decayed(rate, equivalent, config["weight_decay"], _spared(optimizer, model))
    clippings = [clip(config[name]) for name, clip in _CLIPPINGS.items() if config[name]]
    return chain(*clippings, equivalent) if clippings else equivalent


def _spared(optimizer: Any, model: Model) -> tuple[int, ...]:
    """The positions of the weights that `exclude_from_weight_decay` has been called for."""
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    if not (keys or pattern):
        return ()
    if not isinstance(model, KerasModel):
        raise TypeError(
            "exclude_from_weight_decay names Keras's variables, so it needs a Keras model."
        )
    variables = enumerate(model.variables.trainable)
    return tuple(
        at
        for at, variable in variables
        if optimizer._var_key(variable) in keys or (pattern and pattern.search(variable.name))
    )
