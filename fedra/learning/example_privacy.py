"""DP-SGD, which hides each example of a client. The driver traces it into the client's steps.

The batches and the seeds of the noise are drawn where the client's rows are: see `data.poisson`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import attrs
import numpy as np

from fedra import extras, ranges
from fedra.aggregators import accounting, philox, tensors
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import ndtri, scale
from fedra.data import seeds
from fedra.data.viewable import Viewable
from fedra.errors import DataError, TypeCheckError
from fedra.language.decorators import array_computation
from fedra.language.operators import cycled, sequence_reduce


class _PrivateBatches:
    """What a client update gets as its data, so that nothing but a noisy step can read it."""

    @property
    def type_signature(self) -> NoReturn:
        raise TypeCheckError("Under DP-SGD, only trainer.train() may read the client's batches.")


PRIVATE_BATCHES = _PrivateBatches()


def dp_sgd(
    *, noise_multiplier: float, clip_norm: float, delta: float, insecure_seed: int | None = None
) -> "ExamplePrivacy":
    """DP-SGD (Abadi et al., 2016) at each client. Pass it to an algorithm as `example_privacy`.

    Each step draws a Poisson batch, clips each example's gradient to `clip_norm`, and adds noise of
    `noise_multiplier` times that. `Process.epsilons` tells what each client has spent.

    Args:
        delta: The delta at which epsilon is reported. Keep it well below one over a client's rows.
        insecure_seed: Makes the batches and the noise repeat. Whoever knows it can undo the noise.
    """
    extras.require_dp_accounting()
    return ExamplePrivacy(noise_multiplier, clip_norm, delta, insecure_seed)


@attrs.frozen
class ExamplePrivacy:
    """What `dp_sgd` gives."""

    noise_multiplier: float = attrs.field(validator=ranges.POSITIVE)
    clip_norm: float = attrs.field(validator=ranges.POSITIVE)
    delta: float = attrs.field(validator=ranges.PROPER_FRACTION)
    insecure_seed: int | None

    @property
    def first_account(self) -> dict[str, Any]:
        """A client's steps so far, with the highest sampling rate and the least noise of any."""
        return {"steps": np.int64(0), "rate": np.float64(0), "noise_multiplier": np.float64(np.inf)}

    def with_poisson_batches(self, data: Viewable, round_seed: tuple[int, int]) -> Viewable:
        if data._maps or not all(each.length for each in data._view.preparation.paddings):
            raise DataError(
                "Under DP-SGD, no example may affect the gradient of another, as it could through "
                "map() or the length of its batch. Do the map's work in the model or in its loss, "
                "and give pad() a length."
            )
        given = self.insecure_seed
        seed = None if given is None else seeds.to_seed((given, *round_seed))
        return data._arranged(is_poisson=True, poisson_seed=seed, drop_remainder=False)

    def noisy_gradients(self, gradients_of: Callable[..., Any], trainable: Any, step: Any) -> Any:
        """The gradients of one step.

        `gradients_of` takes a seed, a number and a batch of one row. The seed is secret, so that
        the model's own draws do not tell which place in the batch a row has.
        """

        @array_computation
        def start(trainable: Any) -> Any:
            return tuple(xp.zeros_like(tensors.widened(x)) for x in trainable), np.int32(0)

        @array_computation
        def add_clipped(sums: Any, gradients: Any) -> Any:
            length = tensors.norm(gradients)
            # An example whose gradient is not finite adds nothing, since a NaN would give it away.
            factor = xp.where(xp.isfinite(length), xp.minimum(1, self.clip_norm / length), 0)
            return tuple(
                total
                if isinstance(x, tuple)
                else total + scale(tensors.widened(x), factor.astype(total.dtype))
                for total, x in zip(sums, gradients, strict=True)
            )

        @array_computation
        def row_at(rows: Any, number: Array) -> Any:
            return tensors.map_tensors(lambda column: column[number[None]], rows)

        def add_example(carried: Any, _: Any) -> Any:
            sums, number = carried
            row = row_at(step.rows, number)
            return add_clipped(sums, gradients_of(step.noise_seed, number, row)), number + 1

        @array_computation
        def add_noise(sums: Any, seed: Array, expected_size: Array, trainable: Any) -> Any:
            def noisy(total: Array, stream: Array, like: Array) -> Array:
                noise = ndtri(philox.uniform(stream, total.shape, xp.float64) + 2.0**-53)
                noise *= self.noise_multiplier * self.clip_norm
                return ((tensors.as_float64(total) + noise) / expected_size).astype(like.dtype)

            return tuple(map(noisy, sums, philox.streams(seed, len(sums)), trainable))

        sums, _ = sequence_reduce(cycled([0], step.size), start(trainable), add_example)
        return add_noise(sums, step.noise_seed, step.expected_size, trainable)

    def charged(self, account: Any, steps: Any) -> Any:
        """A client's traced account, after a sequence of steps."""

        @array_computation
        def charge(account: Any, rate: Array) -> Any:
            return {
                "steps": account["steps"] + 1,
                "rate": xp.maximum(account["rate"], rate),
                "noise_multiplier": xp.minimum(account["noise_multiplier"], self.noise_multiplier),
            }

        return sequence_reduce(steps, account, lambda so_far, step: charge(so_far, step.rate))

    def epsilon_of(self, account: Mapping[str, Any]) -> float:
        """If a run's settings have changed, each step is charged as the costliest one."""
        if not account["steps"]:
            return 0.0
        charge = accounting.Charge(float(account["noise_multiplier"]), float(account["rate"]))
        return accounting.epsilon_of({charge: int(account["steps"])}, self.delta)
