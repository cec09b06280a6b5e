"""`tff.learning.optimizers`: pure TensorFlow functions, whose settings are part of their state.

They are not Fedra's own optimizers, because users call them in TensorFlow code, and can change
any setting between rounds with `set_hparams`.
"""

import abc
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import attrs
import tensorflow as tf

from fedra import ranges
from fedra.compat import missing_names
from fedra.compat.processes import require_kind
from fedra.compat.tff.structure import update_struct

__all__ = [
    "LEARNING_RATE_KEY",
    "Optimizer",
    "build_adagrad",
    "build_adam",
    "build_adamw",
    "build_rmsprop",
    "build_sgdm",
    "build_yogi",
    "check_weights_gradients_match",
    "handle_indexed_slices_gradients",
    "schedule_learning_rate",
]
__getattr__ = missing_names.getattr_for(__name__)

LEARNING_RATE_KEY = "learning_rate"

_State = TypeVar("_State")
_Weights = TypeVar("_Weights")
_Hparams = TypeVar("_Hparams")
_FRACTIONS = ("momentum", "beta_1", "beta_2", "decay")
_ADAMS_STATE = ("learning_rate", "beta_1", "beta_2", "epsilon", "step")
_MOMENTS = ("accumulator", "preconditioner")

# Takes the settings, a weight, its gradient and its slots. Gives the next weight and slots.
_Rule = Callable[..., tuple[Any, ...]]


class Optimizer(abc.ABC, Generic[_State, _Weights, _Hparams]):
    """The base class of TFF's optimizers."""

    @abc.abstractmethod
    def initialize(self, specs: Any) -> _State:
        """The first state, for weights with the shapes and dtypes of a nest of `tf.TensorSpec`s."""

    @abc.abstractmethod
    def next(self, state: _State, weights: _Weights, gradients: Any) -> tuple[_State, _Weights]:
        """The state and the weights after one step."""

    def get_hparams(self, state: _State) -> Any:
        return OrderedDict()

    def set_hparams(self, state: _State, hparams: _Hparams) -> _State:
        return state


AnyOptimizer = Optimizer[Any, Any, Any]


def require_optimizer(optimizer: Any, name: str) -> AnyOptimizer:
    example = "one such as tff.learning.optimizers.build_sgdm(0.1). TFF 0.87 takes no Keras ones"
    return require_kind(optimizer, Optimizer, name, example)


def handle_indexed_slices_gradients(gradients: Any) -> Any:
    """The gradients, with dense tensors in place of the sparse ones that embeddings have."""

    def dense(x: Any) -> Any:
        return tf.convert_to_tensor(x) if isinstance(x, tf.IndexedSlices) else x

    return tf.nest.map_structure(dense, gradients)


def check_weights_gradients_match(weights: Any, gradients: Any) -> None:
    """Raises a `ValueError` unless each weight has a gradient of its shape and dtype, or None."""
    try:
        tf.nest.assert_same_structure(weights, gradients)
    except (TypeError, ValueError) as error:
        raise ValueError("The gradients must be in the same containers as the weights.") from error
    for weight, gradient in zip(tf.nest.flatten(weights), tf.nest.flatten(gradients), strict=True):
        spec = tf.TensorSpec(weight.shape, weight.dtype)
        if gradient is not None and not spec.is_compatible_with(gradient):
            raise ValueError(
                f"A weight is {spec.dtype.name}{spec.shape}, but its gradient is "
                f"{tf.as_dtype(gradient.dtype).name}{gradient.shape}."
            )


@attrs.frozen(eq=False, slots=False)
class _ByRule(AnyOptimizer):
    """An optimizer that applies a rule to each weight.

    Attributes:
        _slots: The value that each slot's entries start at, by the slot's name.
        _order: The names in the state, if they are not the settings and then the slots. With
            "step" among them, the state counts the steps.
    """

    _rule: _Rule
    _settings: Mapping[str, Any]
    _slots: Mapping[str, Any] = attrs.field(factory=dict)
    _order: Sequence[str] = ()

    def __attrs_post_init__(self) -> None:
        starts = {f"The initial {name}": value for name, value in self._slots.items()}
        for name, value in {**self._settings, **starts}.items():
            if not tf.is_symbolic_tensor(value):
                allowed = ranges.PROBABILITY if name in _FRACTIONS else ranges.NON_NEGATIVE
                allowed.check(name, float(value))

    def initialize(self, specs: Any) -> Any:
        def filled(value: Any) -> Any:
            return tf.nest.map_structure(lambda s: tf.fill(s.shape, tf.cast(value, s.dtype)), specs)

        # A whole number would make the setting an int32, which no later fraction could replace.
        state = {k: float(x) if isinstance(x, int) else x for k, x in self._settings.items()}
        state |= {name: filled(value) for name, value in self._slots.items()}
        return OrderedDict((name, state.get(name, 0)) for name in self._order or state)

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        gradients = handle_indexed_slices_gradients(gradients)
        check_weights_gradients_match(weights, gradients)
        following = OrderedDict(state.items())
        settings = {name: state[name] for name in self._settings}
        if "step" in following:
            following["step"] = state["step"] + 1
            settings["correction"] = _bias_correction(following)
        nests = weights, gradients, *(state[name] for name in self._slots)
        rows = zip(*map(tf.nest.flatten, nests), strict=True)
        stepped = [self._step(settings, *row) for row in rows]
        for column, name in enumerate(self._slots, 1):
            following[name] = tf.nest.pack_sequence_as(state[name], [x[column] for x in stepped])
        return following, tf.nest.pack_sequence_as(weights, [x[0] for x in stepped])

    def _step(self, settings: Any, weight: Any, gradient: Any, *slots: Any) -> tuple[Any, ...]:
        if gradient is None:
            return weight, *slots
        own = {name: tf.cast(value, gradient.dtype) for name, value in settings.items()}
        return self._rule(own, tf.convert_to_tensor(weight), gradient, *slots)

    def get_hparams(self, state: Any) -> Any:
        return OrderedDict((name, state[name]) for name in self._settings)

    def set_hparams(self, state: Any, hparams: Any) -> Any:
        return update_struct(state, **hparams)


def rate_if_plain_sgd(optimizer: AnyOptimizer) -> Any:
    """The learning rate of gradient descent without momentum, or None for any other optimizer."""
    is_plain = isinstance(optimizer, _ByRule) and optimizer._rule is _descend
    return optimizer.initialize(())[LEARNING_RATE_KEY] if is_plain else None


def build_sgdm(learning_rate: Any = 0.01, momentum: Any = None) -> AnyOptimizer:
    """Gradient descent, with momentum if that is given."""
    if momentum is None or (not tf.is_symbolic_tensor(momentum) and momentum == 0):
        return _ByRule(_descend, {"learning_rate": learning_rate})
    settings = {"learning_rate": learning_rate, "momentum": momentum}
    return _ByRule(_with_momentum, settings, {"accumulator": 0.0})


def build_adagrad(
    learning_rate: Any, initial_preconditioner_value: Any = 0.1, epsilon: Any = 1e-7
) -> AnyOptimizer:
    """Adagrad (Duchi et al., 2011)."""
    settings = {"learning_rate": learning_rate, "epsilon": epsilon}
    return _ByRule(_adagrad, settings, {"preconditioner": initial_preconditioner_value})


def build_rmsprop(learning_rate: Any, decay: Any = 0.9, epsilon: Any = 1e-7) -> AnyOptimizer:
    """RMSprop, which divides by a moving root mean square of the gradients."""
    settings = {"learning_rate": learning_rate, "decay": decay, "epsilon": epsilon}
    return _ByRule(_rmsprop, settings, {"preconditioner": 0.0})


def build_adam(
    learning_rate: Any, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-7
) -> AnyOptimizer:
    """Adam (Kingma and Ba, 2015)."""
    return _like_adam(_adam, (learning_rate, beta_1, beta_2, epsilon))


def build_adamw(
    learning_rate: Any,
    beta_1: Any = 0.9,
    beta_2: Any = 0.999,
    epsilon: Any = 1e-7,
    weight_decay: Any = 0.004,
) -> AnyOptimizer:
    """AdamW (Loshchilov and Hutter, 2019)."""
    return _like_adam(_adamw, (learning_rate, beta_1, beta_2, epsilon), weight_decay=weight_decay)


def build_yogi(
    learning_rate: Any,
    beta_1: Any = 0.9,
    beta_2: Any = 0.999,
    epsilon: Any = 1e-3,
    initial_preconditioner_value: Any = 1e-6,
) -> AnyOptimizer:
    """Yogi (Zaheer et al., 2018)."""
    return _like_adam(_yogi, (learning_rate, beta_1, beta_2, epsilon), initial_preconditioner_value)


def _like_adam(
    rule: _Rule, values: Sequence[Any], first_preconditioner: Any = 0.0, **more: Any
) -> AnyOptimizer:
    settings = dict(zip(_ADAMS_STATE, values, strict=False)) | more
    slots = dict(zip(_MOMENTS, (0.0, first_preconditioner), strict=True))
    return _ByRule(rule, settings, slots, (*_ADAMS_STATE, *_MOMENTS, *more))


def schedule_learning_rate(optimizer: Any, schedule_fn: Callable[[Any], Any]) -> AnyOptimizer:
    """An optimizer whose rate is `schedule_fn` of the number of steps that it has taken."""
    return _Scheduled(require_optimizer(optimizer, "optimizer"), schedule_fn)


@attrs.frozen(eq=False, slots=False)
class _Scheduled(AnyOptimizer):
    _inner: AnyOptimizer
    _schedule: Callable[[Any], Any]

    def initialize(self, specs: Any) -> Any:
        return self._after(tf.constant(0), self._inner.initialize(specs))

    def next(self, state: Any, weights: Any, gradients: Any) -> tuple[Any, Any]:
        inner, weights = self._inner.next(state["optimizer"], weights, gradients)
        return self._after(state["round_num"] + 1, inner), weights

    def _after(self, steps: Any, inner: Any) -> Any:
        inner = update_struct(inner, learning_rate=self._schedule(steps))
        return OrderedDict(round_num=steps, optimizer=inner)


def _bias_correction(state: Any) -> tf.Tensor:
    first, second = tf.convert_to_tensor(state["beta_1"]), tf.convert_to_tensor(state["beta_2"])
    step = tf.cast(state["step"], first.dtype)
    return tf.sqrt(1 - tf.cast(second, first.dtype) ** step) / (1 - first**step)


def _descend(settings: Any, weight: Any, direction: Any) -> tuple[Any, ...]:
    return (weight - settings["learning_rate"] * direction,)


def _with_momentum(settings: Any, weight: Any, gradient: Any, velocity: Any) -> tuple[Any, ...]:
    velocity = settings["momentum"] * velocity + gradient
    return *_descend(settings, weight, velocity), velocity


def _adagrad(settings: Any, weight: Any, gradient: Any, squares: Any) -> tuple[Any, ...]:
    squares = squares + tf.square(gradient)
    return *_descend(settings, weight, gradient / tf.sqrt(squares + settings["epsilon"])), squares


def _rmsprop(settings: Any, weight: Any, gradient: Any, squares: Any) -> tuple[Any, ...]:
    squares = _moving_mean(squares, tf.square(gradient), settings["decay"])
    return *_descend(settings, weight, gradient / (tf.sqrt(squares) + settings["epsilon"])), squares


def _adam(settings: Any, weight: Any, gradient: Any, mean: Any, squares: Any) -> tuple[Any, ...]:
    squares = _moving_mean(squares, tf.square(gradient), settings["beta_2"])
    return _by_moments(settings, weight, gradient, mean, squares)


def _adamw(settings: Any, weight: Any, *rest: Any) -> tuple[Any, ...]:
    (decayed,) = _descend(settings, weight, settings["weight_decay"] * weight)
    return _adam(settings, decayed, *rest)


def _yogi(settings: Any, weight: Any, gradient: Any, mean: Any, squares: Any) -> tuple[Any, ...]:
    square = tf.square(gradient)
    squares = squares + (1 - settings["beta_2"]) * tf.sign(square - squares) * square
    return _by_moments(settings, weight, gradient, mean, squares)


def _by_moments(
    settings: Any, weight: Any, gradient: Any, mean: Any, next_squares: Any
) -> tuple[Any, ...]:
    mean = _moving_mean(mean, gradient, settings["beta_1"])
    direction = settings["correction"] * mean / (tf.sqrt(next_squares) + settings["epsilon"])
    return *_descend(settings, weight, direction), mean, next_squares


def _moving_mean(mean: Any, value: Any, decay: Any) -> Any:
    return mean + (value - mean) * (1 - decay)
