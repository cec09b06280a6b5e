"""What the algorithms need from a model, whichever framework it is written in.

Models exist only on the driver, which traces them.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fedra.aggregators.tensors import flatten
from fedra.arrays import extensions
from fedra.arrays import namespace as xp
from fedra.errors import TypeCheckError
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation
from fedra.learning.penalties import Penalty
from fedra.learning.pooling import MetricSums
from fedra.types import FederatedType, SequenceType, TensorType, Type, containers, dtypes, to_type
from fedra.types.caching import cached_by_types
from fedra.types.inference import infer_type
from fedra.types.relations import map_tensors, tensors_of


class Weights(NamedTuple):
    """A model's tensors. The non-trainable ones are frozen weights or moving statistics."""

    trainable: tuple[Any, ...]
    non_trainable: tuple[Any, ...]


class Forward(NamedTuple):
    """The result of a forward pass: the mean loss, the new moving statistics, and the metrics.

    The metrics are in whatever form the objective's `updated` takes.

    Attributes:
        assigned: The new values of the trainable weights that the model itself assigns to.
        outputs: The model's outputs, for a penalty. They never leave a leaf.
    """

    loss: Any
    moving: tuple[Any, ...]
    metrics: tuple[Any, ...]
    assigned: tuple[Any, ...] = ()
    outputs: Any = ()


class Descent(NamedTuple):
    """The result of a forward and a backward pass.

    Attributes:
        gradients: One for each trainable weight, or `()` for a weight that optimizers must skip.
        scaled: The gradients times the factor that was asked for, if they come at no extra cost.
            `gradients` is then empty.
        loss_scale: The loss scale to pass with the next batch.
    """

    forward: Forward
    gradients: tuple[Any, ...]
    scaled: tuple[Any, ...] = ()
    loss_scale: Any = ()


class Objective(abc.ABC):
    """A model's loss and metrics for one type of batch, as leaves of the model's framework.

    Each leaf starts with the same parameters: the client's `int64[2]` seed, the number of the
    batch, the weights, the batch, and the values of the metrics' variables before it. Its random
    draws follow from the first two.

    Attributes:
        framework: The name of the front end that traces it.
        moving: The positions of the non-trainable weights that training changes.
        assigned: The positions of the trainable weights that the model itself assigns to.
        has_own_count: Whether the loss says how many things it is a mean of, in place of rows.
        scorer: Once it is traced, the scoring leaf, and whether that draws at random.
        first_loss_scale: What to scale the loss by at first, or `()` if nothing would underflow.
        metric_sums: How the metrics accumulate over batches and clients.
    """

    framework: ClassVar[str]
    moving: tuple[int, ...] = ()
    assigned: tuple[int, ...] = ()
    has_own_count = False
    scorer: tuple[Computation, bool] | None = None
    first_loss_scale: Any = ()
    metric_sums: MetricSums

    @abc.abstractmethod
    def training_leaf(self, penalty: Penalty | None) -> Computation:
        """A leaf that also takes a loss scale, and a factor or `()`, and gives a `Descent`."""

    @abc.abstractmethod
    def scoring_leaf(self) -> Computation:
        """A leaf that gives the `Forward` of a batch in evaluation, with no moving statistics."""

    @abc.abstractmethod
    def draws_in(self, scoring: Computation) -> bool:
        """Whether the scoring leaf, specialized to its types, makes any random draw."""

    @abc.abstractmethod
    def results(self, values: Sequence[Any], loss: Any, examples: Any) -> dict[str, Any]:
        """The loss and the metrics, from the `values` of their variables.

        `loss` is the sum, over the batches, of the mean loss times the batch's rows. It gets NumPy
        arrays, or else is traced in a `leaf_for_results`.
        """

    def leaf_for_results(self, function: Callable[..., Any]) -> Computation:
        return array_computation(function)

    def updated(self, metrics: Sequence[Any], rows: Any) -> Sequence[Any]:
        """Array code that gives the variables' values after a batch, from its `Forward.metrics`."""
        return metrics

    def own_count(self, values: Any) -> Any:
        """The loss's own count among a batch's metrics or a client's sums, or None for rows."""
        return values[-1] if self.has_own_count else None

    def constrained(self, trainable: Any) -> Any:
        """Applies the weights' constraints to traced weights, after a step."""
        return trainable

    def seed_from_contents(self, batch: Any) -> Any:
        """A traced seed that follows from a traced batch, for an evaluation that is given none."""
        return _hash_batch(batch)

    @property
    def metric_names(self) -> tuple[str, ...]:
        return tuple(name for name in self.metric_sums.positions_of if name != "loss")

    def moving_in(self, weights: Any) -> tuple[Any, ...]:
        return tuple(weights.non_trainable[index] for index in self.moving)

    def with_moving(self, non_trainable: Sequence[Any], moving: Sequence[Any]) -> tuple[Any, ...]:
        """The non-trainable weights, with new values for the moving statistics among them."""
        return replaced(non_trainable, self.moving, moving)

    def with_assigned(self, trainable: Any, assigned: Sequence[Any]) -> Any:
        return replaced(trainable, self.assigned, assigned) if self.assigned else trainable

    def references_of(self, penalty: Penalty | None, weights: Any) -> list[Weights]:
        """The other weights whose outputs a penalty takes, as tensors of the current leaf."""
        pairs = penalty.reference_weights() if penalty else ()
        return [
            Weights(own, self.with_moving(weights.non_trainable, moving)) for own, moving in pairs
        ]


@array_computation
def _hash_batch(batch: Any) -> Any:
    key = xp.zeros((), dtype=xp.int64)
    for column in flatten(batch):
        bits = extensions.bitcast(xp.reshape(column, (-1,)).astype(xp.float64), xp.int64)
        salts = extensions.positions(bits) * extensions.GOLDEN_GAMMA
        key = extensions.mixed_bits(key + xp.sum(extensions.mixed_bits(bits + salts)))
    return xp.stack([key, key >> 32])


class Model(abc.ABC):
    """A model's weights, loss and metrics. `from_torch`, `from_keras` and their like make one.

    Attributes:
        framework: The name of the front end that traces it.
    """

    framework: ClassVar[str]

    def __init__(self) -> None:
        self._objectives: dict[Type, Objective] = {}

    @abc.abstractmethod
    def initial_weights(self) -> Weights: ...

    @property
    @abc.abstractmethod
    def weights_type(self) -> Type:
        """The type of `initial_weights()`, found without copying them."""

    @property
    @abc.abstractmethod
    def names(self) -> Weights:
        """The name of each weight. They never go into a program, since Keras numbers its own."""

    @abc.abstractmethod
    def export(self, weights: Weights) -> Any:
        """The weights in the form in which the model's author knows them."""

    @abc.abstractmethod
    def adopt(self, exported: Any) -> Weights:
        """Converts weights from the form that `export` gives."""

    @property
    @abc.abstractmethod
    def precision(self) -> np.dtype:
        """The dtype in which the model takes floating data."""

    @abc.abstractmethod
    def _build_objective(self, batch: Type) -> Objective: ...

    def objective(self, batch: Type) -> Objective:
        """The objective for one type of batch. It is built on first use."""
        if batch not in self._objectives:
            try:
                self._objectives[batch] = self._build_objective(batch)
            except Exception as error:
                error.add_note(f"The model was being tried on the data's batches: {batch}.")
                if "dtype" in str(error):
                    error.add_note(
                        "If it needs floats where a table has whole numbers, declare those "
                        "columns, as in data.declare(age='float32')."
                    )
                raise
        return self._objectives[batch]

    def batch_type(self, data: Any) -> Type:
        """The type to declare for the batches of `data`, which is client data or its type."""
        if isinstance(data, Type | str):
            type_ = to_type(data)
        elif hasattr(type(data), "type_signature"):
            type_ = data.type_signature
        else:
            raise TypeCheckError(
                f"The data is a {type(data).__name__}. "
                "Pass fd.ClientData(clients).batch(size), or fd.held(name).batch(size)."
            )
        if not (isinstance(type_, FederatedType) and isinstance(type_.member, SequenceType)):
            raise TypeCheckError(
                f"The data should be batches at each client, but is {type_}. Call .batch(size)."
            )
        return _with_floats_as(type_.member.element, self.precision)


@cached_by_types
def _with_floats_as(type_: Type, dtype: np.dtype) -> Type:
    return map_tensors(lambda t: TensorType(dtype, t.shape) if t.dtype.kind == "f" else t, type_)


def map_weights(function: Callable[[Any], Any], weights: Weights) -> Weights:
    return Weights(*(tuple(map(function, group)) for group in weights))


def replaced(items: Any, positions: Sequence[int], others: Any) -> tuple[Any, ...]:
    """Some items, with others at some positions."""
    by_position = dict(zip(positions, others, strict=True))
    return tuple(by_position.get(at, item) for at, item in enumerate(items))


def precision_of(dtypes: Sequence[Any]) -> np.dtype:
    return np.dtype(np.float64 if any(dtype == "float64" for dtype in dtypes) else np.float32)


def type_of_weights(weights: Weights) -> Type:
    """The type of weights, without reading their values. They may also be Keras variables."""
    stand_ins = map_weights(lambda w: np.broadcast_to(np.zeros((), w.dtype), w.shape), weights)
    return infer_type(stand_ins)


def example_of(batch: Type, convert: Callable[[np.ndarray], Any] = np.asarray) -> Any:
    """A batch of zeros, on which to try a model. `convert` makes each of the model's tensors."""
    columns = []
    for type_ in tensors_of(batch):
        # It has two rows, of the least length that rows are padded to.
        shape = [(8 if axis else 2) if n is None else n for axis, n in enumerate(type_.shape or ())]
        zero = b"" if type_.dtype == dtypes.STRING else 0
        columns.append(convert(np.full(shape, zero, dtypes.storage_of(type_.dtype))))
    return containers.nest(batch, iter(columns), containers.build_for_leaf)
