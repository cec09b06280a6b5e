"""Optimizers as pure functions, which the driver traces into client or server steps."""

import abc
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import keras
import tensorflow as tf

from fedra import ranges
from fedra.aggregators.tensors import flatten, map_tensors, pack_like, widened
from fedra.errors import TypeCheckError

Tensors = Sequence[tf.Tensor]
LearningRate = float | Callable[[int], Any]


def _valid_rate(_: object, attribute: Any, value: Any) -> None:
    if not callable(value):
        ranges.NON_NEGATIVE.check(attribute.name, value)


@attrs.define(eq=False, slots=False)  # Not frozen, so that a subclass can have attributes.
class Optimizer(abc.ABC):
    """The base class of optimizers, which update one tensor at a time.

    To write your own, define `step`, and also `slots` if it has state. If you define `__init__`,
    have it call `super().__init__(learning_rate)`.

    Attributes:
        learning_rate: A number, or a function of the number of rounds done, such as a Keras
            schedule. It is an argument of the round, so a change needs no new computation.
    """

    learning_rate: LearningRate = attrs.field(validator=_valid_rate)

    def slots(self, weight: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The optimizer's initial state for one weight."""
        return ()

    @abc.abstractmethod
    def step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Tensors, rate: Any, count: Any
    ) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        """The next weight and slots. `count` is this step's number, from 1."""

    def _rate_at(self, rounds_done: int) -> float:
        if not callable(self.learning_rate):
            return float(self.learning_rate)
        rate = float(self.learning_rate(rounds_done))
        return ranges.NON_NEGATIVE.check(f"The learning rate after {rounds_done} rounds", rate)

    def _local_slots(self, weight: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """The initial state at a client. It is never stored, so its dtype is free to differ."""
        return self.slots(weight)

    def _step_all(
        self, weights: Tensors, gradients: Tensors, slots: Any, rate: Any, count: Any
    ) -> tuple[tuple[tf.Tensor, ...], tuple[Any, ...]]:
        scalars = {
            dtype: (tf.cast(rate, dtype), tf.cast(count, dtype))
            for dtype in dict.fromkeys(weight.dtype for weight in weights)
        }
        stepped = [
            self.step(weight, gradient, own, *scalars[weight.dtype])
            for weight, gradient, own in zip(weights, gradients, slots, strict=True)
        ]
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in stepped):
            raise TypeCheckError(
                f"{type(self).__name__}.step must return the weight and a tuple of slots, "
                "which may be empty."
            )
        return tuple(weight for weight, _ in stepped), tuple(tuple(own) for _, own in stepped)


def sgd(
    learning_rate: LearningRate,
    *,
    momentum: float = 0.0,
    nesterov: bool = False,
    weight_decay: float = 0.0,
) -> Optimizer:
    """Gradient descent. `weight_decay * weight` is added to the gradient, ahead of the momentum."""
    return Sgd(learning_rate, momentum, nesterov, weight_decay)


def adam(
    learning_rate: LearningRate = 0.001,
    *,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
) -> Optimizer:
    """Adam (Kingma and Ba, 2015), as Keras computes it. At the server, it makes FedAdam."""
    return Adam(learning_rate, beta_1, beta_2, epsilon)


def yogi(
    learning_rate: LearningRate = 0.01,
    *,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-3,
) -> Optimizer:
    """Yogi (Zaheer et al., 2018): Adam with a second moment that changes additively."""
    return Yogi(learning_rate, beta_1, beta_2, epsilon)


def adagrad(
    learning_rate: LearningRate = 0.01,
    *,
    initial_accumulator_value: float = 0.1,
    epsilon: float = 1e-7,
) -> Optimizer:
    """Adagrad (Duchi et al., 2011), as Keras computes it."""
    return Adagrad(learning_rate, initial_accumulator_value, epsilon)


class _BuiltIn(Optimizer):
    """The base class of Fedra's own optimizers, which update 16-bit weights in float32.

    In 16 bits, squared gradients underflow, and 0.999 may round to 1.
    """

    def _local_slots(self, weight: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return self.slots(widened(weight))

    def _step_all(
        self, weights: Tensors, gradients: Tensors, slots: Any, rate: Any, count: Any
    ) -> tuple[tuple[tf.Tensor, ...], tuple[Any, ...]]:
        given = tuple(weights), tuple(map(tuple, slots))
        half = [slot for slot in flatten(slots) if slot.dtype.size == 2]
        if half and not isinstance(self, Sgd):
            warnings.warn(
                f"At the server, {type(self).__name__} keeps its squared gradients as "
                f"{half[0].dtype.name}, like the weights, and so loses small ones. Keep the "
                "weights in float32, as Keras's mixed precision does, or use sgd at the server.",
                stacklevel=1,
            )
        weights, slots = map_tensors(widened, given)
        stepped = super()._step_all(weights, list(map(widened, gradients)), slots, rate, count)
        pairs = zip(flatten(stepped), flatten(given), strict=True)
        weights, slots = pack_like(given, [tf.cast(new, old.dtype) for new, old in pairs])
        return tuple(weights), slots


@attrs.frozen
class Sgd(_BuiltIn):
    momentum: float = attrs.field(validator=ranges.FRACTION)
    nesterov: bool
    weight_decay: float = attrs.field(validator=ranges.NON_NEGATIVE)

    def slots(self, weight: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return (tf.zeros_like(weight),) if self.momentum else ()

    def step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Tensors, rate: Any, count: Any
    ) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        if self.weight_decay:
            gradient += self.weight_decay * weight
        if not self.momentum:
            return weight - rate * gradient, ()
        velocity = self.momentum * slots[0] + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return weight - rate * direction, (velocity,)


@attrs.frozen
class Adam(_BuiltIn):
    beta_1: float = attrs.field(validator=ranges.FRACTION)
    beta_2: float = attrs.field(validator=ranges.FRACTION)
    epsilon: float = attrs.field(validator=ranges.POSITIVE)

    def slots(self, weight: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tf.zeros_like(weight), tf.zeros_like(weight)

    def step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Tensors, rate: Any, count: Any
    ) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        first, second = slots
        first += (1 - self.beta_1) * (gradient - first)
        second += (1 - self.beta_2) * self._second_moment_change(second, tf.square(gradient))
        unbiased = rate * tf.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        return weight - unbiased * first / (tf.sqrt(second) + self.epsilon), (first, second)

    def _second_moment_change(self, second: tf.Tensor, square: tf.Tensor) -> tf.Tensor:
        return square - second


class Yogi(Adam):
    def _second_moment_change(self, second: tf.Tensor, square: tf.Tensor) -> tf.Tensor:
        return tf.sign(square - second) * square


@attrs.frozen
class Adagrad(_BuiltIn):
    initial_accumulator_value: float = attrs.field(validator=ranges.NON_NEGATIVE)
    epsilon: float = attrs.field(validator=ranges.POSITIVE)

    def slots(self, weight: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return (tf.zeros_like(weight) + self.initial_accumulator_value,)

    def step(
        self, weight: tf.Tensor, gradient: tf.Tensor, slots: Tensors, rate: Any, count: Any
    ) -> tuple[tf.Tensor, tuple[tf.Tensor, ...]]:
        squares = slots[0] + tf.square(gradient)
        return weight - rate * gradient / tf.sqrt(squares + self.epsilon), (squares,)


_KERAS_EQUIVALENTS: dict[type, tuple[Callable[..., Optimizer], tuple[str, ...]]] = {
    keras.optimizers.SGD: (sgd, ("momentum", "nesterov")),
    keras.optimizers.Adam: (adam, ("beta_1", "beta_2", "epsilon")),
    keras.optimizers.Adagrad: (adagrad, ("initial_accumulator_value", "epsilon")),
}


def to_optimizer(optimizer: Any) -> Optimizer:
    """Accepts an `Optimizer`, or a Keras optimizer whose steps a built-in one exactly matches."""
    if isinstance(optimizer, Optimizer):
        return optimizer
    if type(optimizer) not in _KERAS_EQUIVALENTS:
        raise TypeError(
            f"Cannot use {optimizer!r:.80} as an optimizer. Pass fd.learning.sgd(...), adam(...), "
            "yogi(...) or adagrad(...), or subclass fd.learning.Optimizer."
        )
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
