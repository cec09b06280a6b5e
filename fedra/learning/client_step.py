"""All that one client does in a round, around the user's client update. The driver traces it."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from fedra.aggregators import Aggregator, tensors
from fedra.aggregators.sparsification import TopK
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import checked, scale
from fedra.errors import TypeCheckError
from fedra.language.decorators import array_computation
from fedra.learning import totals
from fedra.learning.example_privacy import PRIVATE_BATCHES, ExamplePrivacy
from fedra.learning.local_weights import LocalWeights
from fedra.learning.model import Model, Weights, precision_of
from fedra.learning.optimizers import Optimizer
from fedra.learning.trainer import Trainer, Update
from fedra.types import TensorType, Type
from fedra.types.inference import infer_type

ClientUpdate = Callable[[Trainer, Any, Any, Any, Any], Update]

_ONLY_THE_LAST_LEG = (
    "The client update trains on from an earlier update's weights, and sends only the change of "
    "the last call of train(). To send the whole change, return "
    "update.replace(change=update.weights.trainable - weights.trainable)."
)


@attrs.frozen
class ClientStep:
    """The parts of an algorithm that act at a client.

    A client's state is the user's own, unless Fedra keeps something there too. It is then a dict,
    with the user's as `state`, and whichever it needs of `local`, `error` and `privacy`.
    """

    model: Model
    client_update: ClientUpdate
    optimizer: Optimizer | None
    aggregator: Aggregator
    local: LocalWeights
    privacy: ExamplePrivacy | None

    @property
    def error_feedback(self) -> TopK | None:
        """The aggregator, if its sparsifying is done here, where its errors can be kept."""
        aggregator = self.aggregator
        return aggregator if isinstance(aggregator, TopK) and aggregator.error_feedback else None

    def first_state(self, weights: Weights, own: Any) -> Any:
        """The state of a new client, or None if clients have none."""
        kept: dict[str, Any] = {}
        if any(self.local):
            kept["local"] = self.local.taken_from(weights)
        if self.error_feedback:
            shared = self.local.shared_among(weights.trainable)
            kept["error"] = tuple(np.zeros(x.shape, precision_of([x.dtype])) for x in shared)
        if self.privacy:
            kept["privacy"] = self.privacy.first_account
        return {"state": () if own is None else own, **kept} if kept else own

    def shared_moving(self, batch: Type) -> list[int]:
        """The positions, among the non-trainable weights, of the statistics that are averaged."""
        return [
            at for at in self.model.objective(batch).moving if at not in self.local.non_trainable
        ]

    def run(
        self, batch: Type, sent: Any, state: Any, data: Any, rows: Any, seed: Any
    ) -> tuple[Any, Update]:
        """What a client sends and keeps, and the update that this was made from.

        `rows` is its number of rows, or None if its batches are whole epochs.
        """
        weights, shared, rate = sent
        has_parts = bool(any(self.local) or self.error_feedback or self.privacy)
        own = state.state if has_parts else state
        if any(self.local):
            weights = self.local.put_into(weights, state.local)
        parts = self.optimizer, rate, shared, data, rows, self.privacy, self.local.trainable
        trainer = Trainer(self.model, batch, *parts)
        update = self.client_update(
            trainer, weights, own, PRIVATE_BATCHES if self.privacy else data, seed
        )
        try:
            self._check(update, weights, own, shared)
        except TypeCheckError as error:
            raise error._at_function(self.client_update) from None
        if trainer._is_later_leg(update.change):
            warnings.warn(_ONLY_THE_LAST_LEG, stacklevel=1)
        change = () if update.change is None else self.local.shared_among(update.change)
        following = {"state": own if update.state is None else update.state}
        if any(self.local):
            following["local"] = self.local.taken_from(update.weights)
        if self.error_feedback and update.change is not None:
            change, following["error"] = self._sparsified(change, state.error)
        message = {
            "change": change,
            "moving": tuple(update.weights.non_trainable[at] for at in self.shared_moving(batch)),
            "shared_change": _or_nothing(update.shared_change),
            "extras": _or_nothing(update.extras),
        }
        before = {name: state[name] for name in following} if has_parts else {"state": own}
        metrics = tuple((update.metrics or {}).values())
        result, kept = _screen(
            message, update.totals, _or_nothing(update.weight), metrics, following, before
        )
        if not has_parts:
            return (result, kept.state), update
        kept = {
            name: (kept if name in following else state)[name]
            for name in state.type_signature.names
        }
        if self.privacy:  # A client that is left out has spent its privacy all the same.
            kept["privacy"] = self.privacy.charged(state.privacy, data)
        return (result, kept), update

    def _sparsified(self, change: Any, error: Any) -> tuple[Any, Any]:
        top_k = self.error_feedback
        assert top_k is not None

        @array_computation
        def sparsify(change: Any, error: Any) -> Any:
            corrected = tuple(map(xp.add, map(tensors.widened, change), error))
            pairs = zip(top_k.largest_of(corrected), change, strict=True)
            sent = tuple(x.astype(like.dtype) for x, like in pairs)
            return sent, tuple(map(xp.subtract, corrected, map(tensors.widened, sent)))

        return tuple(sparsify(change, error))

    def _check(self, update: Any, weights: Any, own: Any, shared: Any) -> None:
        if not isinstance(update, Update):
            raise TypeCheckError(
                "A client update must return what trainer.train(...) gives, "
                f"changed with .replace(...) if need be, but returns {update!r:.80}."
            )
        if self.aggregator.sampling is not None:
            _require_nothing_exact(update)
        if update.state is not None:
            _require_like(own, update.state, "state", "client_state")
        if update.change is not None:
            _require_like(weights.trainable, update.change, "change", "the trainable weights")
        if update.shared_change is not None:
            _require_like(shared, update.shared_change, "shared_change", "shared_state")
        _require_like(weights, update.weights, "weights", "the model's")
        if not isinstance(update.metrics, Mapping | None):
            raise TypeCheckError("The update's metrics must be a dict of numbers, by name.")
        numbers = {f"metric {name!r}": x for name, x in (update.metrics or {}).items()}
        for what, number in ({"weight": update.weight} | numbers).items():
            type_ = TensorType("bool") if number is None else infer_type(number, f"The {what}")
            if not (isinstance(type_, TensorType) and type_.shape == ()):
                raise TypeCheckError(f"The update's {what} should be a number, but is {type_}.")


def _require_nothing_exact(update: Update) -> None:
    if update.shared_change is not None:
        raise TypeCheckError(
            "The changes to the shared state would reach the server without noise. "
            "Use a private aggregator with an algorithm that has no shared state."
        )
    if update.extras is not None or update.metrics or update.change is None:
        raise TypeCheckError(
            "A private aggregator adds noise only to the change, so the update needs one, and can "
            "have no extras and no metrics."
        )


def _or_nothing(value: Any) -> Any:
    return () if value is None else value


@array_computation
def _screen(
    message: Any, seen: totals.Totals, weight: Any, metrics: Any, state: Any, old_state: Any
) -> tuple[dict[str, Any], Any]:
    """Gives weight 0 to a client that is empty or not finite, and leaves its state as it was."""
    is_counted, packed = totals.pack_for_training(seen, (message, weight, state))
    counts, examples = packed[totals.IS_COUNTED], packed[totals.EXAMPLES]
    if isinstance(weight, tuple):
        weight = examples
    else:
        weight = scale(tensors.as_float64(weight), counts)
        weight = checked(weight, weight >= 0, "An update's weight is negative. Use 0 or more.")

    def as_sums(metric: Array) -> Array:
        """A secure sum takes only finite numbers, so those that are not are counted apart."""
        is_finite = xp.isfinite(weighted := scale(tensors.as_float64(metric), examples))
        return xp.stack([xp.where(is_finite, weighted, 0), tensors.as_float64(~is_finite)])

    result = {
        **message,
        "change": tuple(tensors.flatten(message["change"])),
        "moving": tuple(
            x if tensors.is_floating(x) else tensors.as_float64(x) for x in message["moving"]
        ),
        "metrics": tuple(map(as_sums, metrics)),
        "counts": counts,
        "weight": weight,
        "ledger": packed,
    }
    return result, chosen(is_counted, state, old_state)


def chosen(condition: Array, new: Any, old: Any) -> Any:
    """Array code that gives `new` if the condition holds, and otherwise `old`."""
    pairs = zip(tensors.flatten(new), tensors.flatten(old), strict=True)
    return tensors.pack_like(old, [xp.where(condition, x, y) for x, y in pairs])


def _require_like(like: Any, value: Any, field: str, origin: str) -> None:
    expected, actual = infer_type(like), infer_type(value, f"The update's {field}")
    if not expected.is_assignable_from(actual):
        raise TypeCheckError(
            f"The update's {field} should be {expected}, like {origin}, but is {actual}."
        )
