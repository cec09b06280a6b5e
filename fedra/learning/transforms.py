"""Changes to the gradients on their way to an optimizer. The driver traces them into its steps."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import attrs

from fedra import ranges
from fedra.aggregators import tensors
from fedra.arrays import namespace as xp
from fedra.errors import TypeCheckError
from fedra.language import front_ends
from fedra.language.computation import Computation, PolymorphicComputation
from fedra.language.decorators import array_computation
from fedra.language.precision import in_precision_of
from fedra.learning.optimizers import Optimizer, Tensors, is_absent
from fedra.types.inference import infer_type

Transform = Callable[..., Sequence[Any]]


def chain(*steps: Any) -> Optimizer:
    """An optimizer that passes the gradients through some transforms, and then to the last step.

    A transform is a function from a tuple of gradients to another. It may take the tuple of their
    weights too. Write it as array code, or as code of the model's framework. The last step is
    anything that an algorithm takes as an optimizer.
    """
    *transforms, optimizer = steps or (None,)
    if optimizer is None or not all(map(callable, transforms)):
        raise TypeError(
            "chain() takes transforms and then an optimizer, as in "
            "chain(fd.learning.clip_by_norm(1.0), fd.learning.sgd(0.1))."
        )
    rate = optimizer.learning_rate if isinstance(optimizer, Optimizer) else 0.0
    return Chain(rate, tuple(transforms), optimizer)


def clip_by_norm(norm: float, *, each: bool = False) -> Transform:
    """A transform that scales the gradients down to `norm`: all together, or `each` by itself."""
    ranges.POSITIVE.check("norm", norm)

    @array_computation
    def clip_norms(gradients: Any) -> Any:
        bound = xp.asarray(norm, dtype=xp.float64)
        if each:
            return tuple(tensors.clip(gradient, bound)[0] for gradient in gradients)
        return tensors.clip(gradients, bound)[0]

    return clip_norms


def clip_by_value(value: float) -> Transform:
    """A transform that keeps each entry of the gradients from minus `value` to `value`."""
    ranges.POSITIVE.check("value", value)

    @array_computation
    def clip_values(gradients: Any) -> Any:
        return tuple(xp.clip(gradient, -value, value) for gradient in gradients)

    return clip_values


@attrs.frozen
class Chain(Optimizer):
    """What `chain` gives. `to_optimizer` makes sure that `inner` is an `Optimizer`."""

    transforms: tuple[Transform, ...]
    inner: Any

    def step(self, weight: Any, gradient: Any, slots: Tensors, rate: Any, count: Any) -> NoReturn:
        raise TypeError("A chain sees all the gradients, so it cannot step one weight at a time.")

    @property
    def _knows_its_rate(self) -> bool:
        return self.inner._knows_its_rate

    def _first_slots(self, framework: str, weights: Tensors) -> Any:
        return self.inner._first_slots(framework, weights)

    def _started(self, framework: str, weights: Any) -> Any:
        return self.inner._started(framework, weights)

    def _stepped(self, framework: str, weights: Any, gradients: Any, *rest: Any) -> Any:
        present = [at for at, gradient in enumerate(gradients) if not is_absent(gradient)]
        own = tuple(gradients[at] for at in present)
        for transform in self.transforms if present else ():
            own = _applied(transform, framework, own, tuple(weights[at] for at in present))
        changed = dict(zip(present, own, strict=True))
        gradients = tuple(changed.get(at, ()) for at in range(len(gradients)))
        return self.inner._stepped(framework, weights, gradients, *rest)


def _applied(transform: Transform, framework: str, gradients: Any, weights: Any) -> Any:
    parameters = inspect.signature(transform).parameters.values()
    count = sum(parameter.default is parameter.empty for parameter in parameters)
    leaf: Any = transform
    if not isinstance(transform, Computation):
        frameworks = front_ends.frameworks_for([transform], default=framework)
        leaf = PolymorphicComputation(transform, front_ends.first_that_works(frameworks))
    result = leaf(*(gradients, weights)[:count])
    try:
        return tuple(in_precision_of(infer_type(gradients), result, "The result of a transform"))
    except TypeCheckError as error:
        raise error._at_function(transform) from None
