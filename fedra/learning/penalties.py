"""Terms that a client minimizes beside the loss. The driver traces them into the model's leaf."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from fedra.aggregators.tensors import as_float64, widened
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.errors import TypeCheckError
from fedra.language import front_ends
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation
from fedra.language.tracing import current_leaf

_EXTRAS = ("batch", "outputs", "references")


@attrs.frozen(eq=False)
class Penalty:
    """A user's penalty, in a form that any framework's leaf can call.

    Attributes:
        extras: The names of what it takes besides the trainable weights.
        references: For each other model whose outputs it takes, the traced trainable weights and
            moving statistics.
    """

    function: Callable[..., Any]
    extras: tuple[str, ...]
    references: Sequence[tuple[Any, Sequence[Any]]]

    @classmethod
    def of(cls, function: Any, trainable: Any, references: Sequence[Any]) -> "Penalty":
        if not callable(function):
            raise TypeCheckError(f"A penalty is a function of the weights, not {function!r:.80}.")
        others = list(inspect.signature(function).parameters.values())[1:]
        required = (x for x in others if x.default is x.empty)
        extras = tuple(x.name for x in required if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
        if unknown := [name for name in extras if name not in _EXTRAS]:
            raise TypeCheckError(
                f"The penalty has the parameter {unknown[0]!r}. After the trainable weights, it "
                "can have any of batch, outputs and references."
            )._at_function(function)
        if bool(references) != ("references" in extras):
            raise TypeCheckError(
                "references= gives the outputs of other weights to the penalty's parameter "
                "references. Have both, or neither."
            )
        return cls(_for_any_leaf(function, trainable, extras), extras, references)

    def reference_weights(self) -> list[tuple[tuple[Any, ...], ...]]:
        """The `references`, as tensors of the leaf that is being traced."""
        scope = current_leaf.get()
        assert scope is not None
        return [tuple(tuple(map(scope.capture, part)) for part in x) for x in self.references]

    def __call__(self, trainable: Any, batch: Any, outputs: Any, references: Any) -> Any:
        needed = [*references, *([outputs] if "outputs" in self.extras else [])]
        if any(isinstance(each, tuple) and not each for each in needed):
            raise TypeCheckError(
                "The penalty needs the model's outputs. Have the loss function return them third: "
                "return loss, metrics, outputs."
            )._at_function(self.function)
        given = dict(zip(_EXTRAS, (batch, outputs, tuple(references)), strict=True))
        value = self.function(trainable, **{name: given[name] for name in self.extras})
        if getattr(value, "shape", ()) != () and value.shape != None:  # noqa: E711 - TensorFlow's unknown shape
            raise TypeCheckError(
                f"The penalty must give a scalar, but gives the shape {tuple(value.shape)}. "
                "Take the mean over the batch."
            )._at_function(self.function)
        return value


def proximal(anchor: Any, strength: float) -> Callable[[Sequence[Any]], Any]:
    """The penalty `strength / 2` times the squared distance from the weights `anchor`."""

    @array_computation
    def proximal_term(trainable: Sequence[Array]) -> Any:
        gaps = (widened(w - a) for w, a in zip(trainable, anchor.trainable, strict=True))
        return strength / 2 * sum(as_float64(xp.sum(xp.square(gap))) for gap in gaps)

    return proximal_term


def _for_any_leaf(penalty: Any, trainable: Any, extras: Sequence[str]) -> Callable[..., Any]:
    """A penalty that is array code, as a computation, which the model's leaf can call."""
    if isinstance(penalty, Computation):
        return penalty
    if extras:
        return array_computation(penalty) if front_ends.is_array_code(penalty) else penalty
    if front_ends.frameworks_for([penalty], default=None)[0] != front_ends.ARRAYS:
        return penalty
    try:
        return array_computation(lambda own: penalty(own), trainable.type_signature)  # noqa: PLW0108 - it has one parameter
    except Exception:
        if front_ends.is_array_code(penalty):
            raise
        return penalty  # It uses methods that only the model's own tensors have.
