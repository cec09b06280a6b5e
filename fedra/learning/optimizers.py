"""Optimizers as pure functions, which the driver traces into client or server steps."""

import abc
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

import attrs

from fedra import ranges
from fedra.aggregators.tensors import flatten, map_tensors, pack_like, widened
from fedra.arrays import namespace as xp
from fedra.errors import TypeCheckError
from fedra.language import front_ends
from fedra.language.computation import PolymorphicComputation
from fedra.language.decorators import array_computation
from fedra.learning.eager_calls import call_eagerly, on_any_tensors
from fedra.types import StructType

Tensors = Sequence[Any]
LearningRate = float | Callable[[int], Any]


def _valid_rate(_: object, attribute: Any, value: Any) -> None:
    if not callable(value):
        ranges.NON_NEGATIVE.check(attribute.name, value)


@attrs.define(eq=False, slots=False)  # Not frozen, so that a subclass can have attributes.
class Optimizer(abc.ABC):
    """The base class of optimizers, which update one tensor at a time.

    To write your own, define `step`, and also `slots` if it has state. Write them as array code, as
    for `array_computation`, and it works with every framework. They may also be TensorFlow, PyTorch
    or JAX code. If you define `__init__`, have it call `super().__init__(learning_rate)`.

    Attributes:
        learning_rate: A number, or a function of the number of rounds done, such as a Keras
            schedule. It is an argument of the round, so a change needs no new computation.
    """

    learning_rate: LearningRate = attrs.field(validator=_valid_rate)

    def slots(self, weight: Any) -> tuple[Any, ...]:
        """The optimizer's initial state for one weight."""
        return ()

    @abc.abstractmethod
    def step(
        self, weight: Any, gradient: Any, slots: Tensors, rate: Any, count: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        """The next weight and slots. `count` is this step's number, from 1."""

    def _rate_at(self, rounds_done: int) -> float:
        if not callable(self.learning_rate):
            return float(self.learning_rate)
        rate = float(self.learning_rate(rounds_done))
        return ranges.NON_NEGATIVE.check(f"The learning rate after {rounds_done} rounds", rate)

    @property
    def _knows_its_rate(self) -> bool:
        return True

    @property
    def _is_plain_sgd(self) -> bool:
        return False

    def _frameworks(self, of_model: str) -> list[str]:
        """The front ends to try its methods with."""
        return front_ends.frameworks_for([self.step, self.slots], default=of_model)

    def _first_slots(self, framework: str, weights: Tensors) -> Any:
        """The initial state at the server, from NumPy weights."""
        return call_eagerly(
            self._frameworks(framework), lambda own: tuple(map(self.slots, own)), weights
        )

    def _started(self, framework: str, weights: Any) -> Any:
        """The initial state at a client, as a traced value."""

        def start_optimizer(weights: Tensors) -> Any:
            return self._local_slots(weights)

        return self._leaf(start_optimizer, framework)(weights)

    def _stepped(self, framework: str, weights: Any, gradients: Any, *rest: Any) -> Any:
        """`_step_all` on traced values."""

        def step_optimizer(weights: Any, gradients: Any, slots: Any, rate: Any, count: Any) -> Any:
            return self._step_all(weights, gradients, slots, rate, count)

        return self._leaf(step_optimizer, framework)(weights, gradients, *rest)

    def _leaf(self, function: Callable[..., Any], framework: str) -> PolymorphicComputation:
        tracer = front_ends.first_that_works(self._frameworks(framework))
        return PolymorphicComputation(function, tracer)

    def _local_slots(self, weights: Tensors) -> Any:
        """The state at a client is never stored, so its dtypes are free to differ."""
        return tuple(tuple(self.slots(weight)) for weight in weights)

    def _step_all(
        self, weights: Tensors, gradients: Tensors, slots: Any, rate: Any, count: Any
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The next weights and slots. A weight whose gradient is `()` stays as it is."""
        likes = {weight.dtype: weight for weight in weights}
        scalars = {dtype: _in_dtype_of(like, rate, count) for dtype, like in likes.items()}
        stepped = [
            (weight, own)
            if isinstance(gradient, tuple)
            else self.step(weight, gradient, own, *scalars[weight.dtype])
            for weight, gradient, own in zip(weights, gradients, slots, strict=True)
        ]
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in stepped):
            raise TypeCheckError(
                f"{type(self).__name__}.step must return the weight and a tuple of slots, "
                "which may be empty."
            )
        return tuple(weight for weight, _ in stepped), tuple(tuple(own) for _, own in stepped)


class FrameworkOptimizer(Optimizer):
    """The base class of adapters for a framework's optimizer, which steps all weights at once."""

    framework: ClassVar[str]

    def __init__(self) -> None:
        super().__init__(0.0)

    def step(self, weight: Any, gradient: Any, slots: Tensors, rate: Any, count: Any) -> NoReturn:
        raise TypeError("A PyTorch or Optax optimizer cannot step one weight at a time.")

    @property
    def _knows_its_rate(self) -> bool:
        return False

    def _frameworks(self, of_model: str) -> list[str]:
        return [self.framework]


def is_absent(gradient: Any) -> bool:
    """Whether a gradient, which may be traced, is the `()` of a weight that takes no step."""
    return isinstance(getattr(gradient, "type_signature", gradient), tuple | StructType)


@array_computation
def _in_dtype_of(weight: Any, rate: Any, count: Any) -> tuple[Any, Any]:
    return rate.astype(weight.dtype), count.astype(weight.dtype)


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


def adamw(
    learning_rate: LearningRate = 0.001,
    *,
    weight_decay: float = 0.004,
    beta_1: float = 0.9,
    beta_2: float = 0.999,
    epsilon: float = 1e-7,
) -> Optimizer:
    """AdamW (Loshchilov and Hutter, 2019), as Keras computes it: Adam with decoupled decay."""
    return Decayed(learning_rate, Adam(learning_rate, beta_1, beta_2, epsilon), weight_decay)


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

    def _frameworks(self, of_model: str) -> list[str]:
        return [front_ends.ARRAYS]

    def _local_slots(self, weights: Tensors) -> Any:
        return super()._local_slots(list(map(widened, weights)))

    def _step_all(
        self, weights: Tensors, gradients: Tensors, slots: Any, rate: Any, count: Any
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        given = tuple(weights), tuple(map(tuple, slots))
        half = [slot for slot in flatten(slots) if slot.dtype.itemsize == 2]
        if half and not isinstance(self, Sgd):
            warnings.warn(
                f"At the server, {type(self).__name__} keeps its squared gradients as "
                f"{half[0].dtype.name}, like the weights, and so loses small ones. Keep the "
                "weights in float32, as mixed precision does, or use sgd at the server.",
                stacklevel=1,
            )
        weights, slots = map_tensors(widened, given)
        stepped = super()._step_all(weights, map_tensors(widened, gradients), slots, rate, count)
        pairs = zip(flatten(stepped), flatten(given), strict=True)
        weights, slots = pack_like(given, [new.astype(old.dtype) for new, old in pairs])
        return tuple(weights), slots


@attrs.frozen
class Sgd(_BuiltIn):
    momentum: float = attrs.field(validator=ranges.FRACTION)
    nesterov: bool
    weight_decay: float = attrs.field(validator=ranges.NON_NEGATIVE)

    @property
    def _is_plain_sgd(self) -> bool:
        return not (self.momentum or self.weight_decay)

    @on_any_tensors
    def slots(self, weight: Any) -> tuple[Any, ...]:
        return (xp.zeros_like(weight),) if self.momentum else ()

    @on_any_tensors
    def step(
        self, weight: Any, gradient: Any, slots: Tensors, rate: Any, count: Any
    ) -> tuple[Any, tuple[Any, ...]]:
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

    @on_any_tensors
    def slots(self, weight: Any) -> tuple[Any, ...]:
        return xp.zeros_like(weight), xp.zeros_like(weight)

    @on_any_tensors
    def step(
        self, weight: Any, gradient: Any, slots: Tensors, rate: Any, count: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        first, second = slots
        first += (1 - self.beta_1) * (gradient - first)
        second += (1 - self.beta_2) * self._second_moment_change(second, xp.square(gradient))
        unbiased = rate * xp.sqrt(1 - self.beta_2**count) / (1 - self.beta_1**count)
        return weight - unbiased * first / (xp.sqrt(second) + self.epsilon), (first, second)

    def _second_moment_change(self, second: Any, square: Any) -> Any:
        return square - second


class Yogi(Adam):
    def _second_moment_change(self, second: Any, square: Any) -> Any:
        return xp.sign(square - second) * square


@attrs.frozen
class Adagrad(_BuiltIn):
    initial_accumulator_value: float = attrs.field(validator=ranges.NON_NEGATIVE)
    epsilon: float = attrs.field(validator=ranges.POSITIVE)

    @on_any_tensors
    def slots(self, weight: Any) -> tuple[Any, ...]:
        return (xp.zeros_like(weight) + self.initial_accumulator_value,)

    @on_any_tensors
    def step(
        self, weight: Any, gradient: Any, slots: Tensors, rate: Any, count: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        squares = slots[0] + xp.square(gradient)
        return weight - rate * gradient / xp.sqrt(squares + self.epsilon), (squares,)


@attrs.frozen
class Decayed(_BuiltIn):
    """An optimizer that shrinks each weight before its step, except at `spared` positions."""

    inner: Optimizer
    weight_decay: float = attrs.field(validator=ranges.NON_NEGATIVE)
    spared: tuple[int, ...] = ()

    def slots(self, weight: Any) -> tuple[Any, ...]:
        return self.inner.slots(weight)

    @on_any_tensors
    def step(
        self, weight: Any, gradient: Any, slots: Tensors, rate: Any, count: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        decayed = weight - rate * self.weight_decay * weight
        return self.inner.step(decayed, gradient, slots, rate, count)

    def _step_all(self, *arguments: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        weights, slots = super()._step_all(*arguments)
        plain, _ = self.inner._step_all(*arguments) if self.spared else ((), ())
        return tuple(plain[at] if at in self.spared else x for at, x in enumerate(weights)), slots
