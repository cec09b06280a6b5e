"""The aggregator for client-level differential privacy.

Each client clips its own value. The server adds Gaussian noise to the sum, from secret bits that
the driver draws for each call. Sampling the cohorts is left to `fedra.learning.privacy`.
"""

import itertools
import math
import secrets
from typing import Any

import attrs
import numpy as np

from fedra import extras, ranges
from fedra.aggregators import accounting, tensors
from fedra.aggregators.basic import Mean, inner_or_mean, narrowed
from fedra.aggregators.clipping import next_norm
from fedra.aggregators.protocol import Aggregate, Aggregator, Inputs, Sampling, Wrapper
from fedra.aggregators.secure import SecureMean
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.arrays.extensions import (
    ndtri,
)
from fedra.errors import TypeCheckError
from fedra.language.decorators import array_computation
from fedra.language.operators import federated_broadcast, federated_map
from fedra.types import to_type
from fedra.types.relations import tensors_of

# The choices of Andrew et al. (2021) for a clipping norm that adapts.
_CLIENTS_PER_UNIT_OF_COUNT_NOISE = 20
_NORM_LEARNING_RATE = 0.2


def differentially_private(
    *,
    noise_multiplier: float,
    clip_norm: float,
    population: int,
    sampling_rate: float = 1.0,
    delta: float = 1e-5,
    quantile: float | None = None,
    inner: Aggregator | None = None,
    insecure_seed: int | None = None,
) -> Aggregator:
    """A mean that hides whether any one client took part (McMahan et al., 2018).

    Each value is clipped, the sum gets Gaussian noise of `noise_multiplier * clip_norm`, and it is
    divided by the expected number of clients. Clients count alike. The call needs `entropy`.

    Args:
        noise_multiplier: The standard deviation of the noise, in clipping norms.
        clip_norm: The most that one client can add to the sum.
        population: How many clients there are to draw from.
        sampling_rate: Each client's chance to be in a round. A learning process does the drawing.
        delta: The delta for which epsilon is reported.
        quantile: Makes the norm follow this quantile of the clients' norms, privately, at the same
            epsilon (Andrew et al., 2021).
        inner: A `secure_mean`, so that the server sees only the total to which it adds noise.
        insecure_seed: Makes the noise and the samples repeat, for a test. That voids the privacy.
    """
    extras.require_dp_accounting()
    inner = inner_or_mean(inner)
    if not isinstance(inner, Mean | SecureMean):
        raise ValueError(
            "The noise is scaled for a mean, so inner must be mean() or secure_mean(...). "
            "Put other aggregators around differentially_private(...)."
        )
    return Private(
        inner,
        noise_multiplier,
        clip_norm,
        population,
        sampling_rate,
        delta,
        quantile,
        insecure_seed,
    )


@attrs.frozen
class Private(Wrapper):
    """The aggregator that `differentially_private` makes.

    Its state records the settings that it started with, since its epsilon assumes that every round
    so far had the same ones.
    """

    inner: Aggregator
    noise_multiplier: float = attrs.field(validator=ranges.POSITIVE)
    clip_norm: float = attrs.field(validator=ranges.POSITIVE)
    population: int = attrs.field(validator=ranges.COUNT)
    sampling_rate: float = attrs.field(validator=ranges.Range(0, 1, has_least=False, has_most=True))
    delta: float = attrs.field(validator=ranges.PROPER_FRACTION)
    quantile: float | None = attrs.field(
        validator=attrs.validators.optional(ranges.PROPER_FRACTION)
    )
    insecure_seed: int | None = attrs.field(validator=attrs.validators.optional(ranges.INDEX))

    def __attrs_post_init__(self) -> None:
        if isinstance(self.inner, SecureMean) and self.inner.clip_norm < self.clip_norm:
            raise ValueError(
                f"The noise is for a norm of {self.clip_norm:g}, but the secure mean would clip to "
                f"{self.inner.clip_norm:g}. Give it at least that norm."
            )
        if self.quantile is not None and 2 * self._count_noise <= self.noise_multiplier:
            needed = self.noise_multiplier * _CLIENTS_PER_UNIT_OF_COUNT_NOISE / 2
            raise ValueError(
                f"At this noise_multiplier, the norm can adapt only with more than {needed:g} "
                "clients a round. Raise sampling_rate, or leave out quantile."
            )

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.population,
            self.sampling_rate,
            self.insecure_seed,
            self.noise_multiplier,
            self.delta,
        )

    def initialize(self) -> Any:
        return {
            "rounds": np.int64(0),
            "norm": np.float64(self.clip_norm),
            "noise_multiplier": np.float64(self.noise_multiplier),
            "sampling_rate": np.float64(self.sampling_rate),
        }

    def entropy(self, state: Any, value_type: Any) -> np.ndarray:
        self._require_same_settings(state)
        # The noise takes one number for each entry, and one for the count of clipped clients.
        count = 1 + sum(math.prod(t.static_shape or ()) for t in tensors_of(to_type(value_type)))
        if self.insecure_seed is None:
            return np.frombuffer(secrets.token_bytes(8 * count), np.uint64)
        generator = np.random.default_rng([self.insecure_seed, int(state["rounds"])])
        return generator.integers(2**64, size=count, dtype=np.uint64)

    def epsilon(self, state: Any) -> float:
        self._require_same_settings(state)
        charge = accounting.Charge(self.noise_multiplier, self.sampling_rate)
        return accounting.epsilon_of({charge: int(state["rounds"])}, self.delta)

    def aggregate(self, state: Any, inputs: Inputs) -> Aggregate:
        if inputs.entropy is None:
            raise TypeCheckError(
                "differentially_private() draws its noise from secret bits. Call it with entropy=, "
                "a uint64[?]@SERVER parameter for which you pass aggregator.entropy(state, type)."
            )

        @array_computation
        def add_noise(state: Any, sums: Any, entropy: Array) -> tuple[Any, Any]:
            mean, (clients, votes) = sums
            total = tensors.map_tensors(lambda x: x * clients, mean)
            *noises, count_noise = _standard_normals(entropy, [*tensors.flatten(total), votes])
            deviation = self._sum_noise_multiplier * state["norm"]
            means = [
                (x + deviation * noise) / self._expected_clients
                for x, noise in zip(tensors.flatten(total), noises, strict=True)
            ]
            next_state = {**state, "rounds": state["rounds"] + 1}
            if self.quantile is not None:
                share = 0.5 + (votes + self._count_noise * count_noise) / self._expected_clients
                next_state["norm"] = next_norm(
                    state["norm"], share, self.quantile, _NORM_LEARNING_RATE
                )
            return next_state, tensors.pack_like(total, means)

        norm = federated_broadcast(state["norm"])
        clipped, counts, vote = federated_map(_bound, (inputs.value, inputs.weight, norm))
        # The inner aggregator's measurements are dropped, since they have no noise.
        exact_mean = self.inner.aggregate((), Inputs(clipped, counts)).result
        sums = exact_mean, self.total((counts, vote))
        next_state, mean = federated_map(add_noise, (state, sums, inputs.entropy))
        return Aggregate(next_state, narrowed(mean, inputs.member), {"clip_norm": state["norm"]})

    @property
    def _expected_clients(self) -> float:
        return self.population * self.sampling_rate

    @property
    def _count_noise(self) -> float:
        """The standard deviation of the noise on the count of clipped clients."""
        return self._expected_clients / _CLIENTS_PER_UNIT_OF_COUNT_NOISE

    @property
    def _sum_noise_multiplier(self) -> float:
        """The sum's noise multiplier, which is larger if the count takes a part of the budget."""
        if self.quantile is None:
            return self.noise_multiplier
        return 1 / math.sqrt(self.noise_multiplier**-2 - (2 * self._count_noise) ** -2)

    def _require_same_settings(self, state: Any) -> None:
        made_with = {name: state[name] for name in ("noise_multiplier", "sampling_rate")}
        if self.quantile is None:
            made_with["clip_norm"] = state["norm"]
        for name, setting in made_with.items():
            if setting != getattr(self, name):
                raise ValueError(
                    f"This state was made with {name}={setting:g}, and cannot go on with "
                    f"{getattr(self, name):g}. Keep the setting, or start a new run."
                )


@array_computation
def _bound(value: Any, weight: Array, norm: Array) -> tuple[Any, Array, Array]:
    """A client's clipped value, whether it counts, and its vote on the norm.

    The vote is 1/2 if the norm was large enough for the value, and -1/2 if it was not.
    """
    tensors.floats_in(value, "differentially_private()")
    # In float64, so that rounding cannot take a value measurably past the norm.
    wide = tensors.map_tensors(lambda x: xp.astype(x, xp.float64), value)
    clipped, was_longer = tensors.clip(wide, norm)
    # A client that is not finite is left out, since a NaN in the result would give it away.
    counts = xp.astype(tensors.is_finite(wide) & (weight > 0), xp.float64)
    return clipped, counts, counts * (0.5 - xp.astype(was_longer, xp.float64))


def _standard_normals(entropy: Array, templates: list[Array]) -> list[Array]:
    """Standard normal noise in the shape of each template.

    Each draw is made from 52 bits of entropy, by the inverse of the normal distribution function.
    """
    starts = [0, *itertools.accumulate(math.prod(template.shape) for template in templates)]
    bits = xp.reshape(entropy, (starts[-1],)) >> 12
    draws = ndtri((xp.astype(bits, xp.float64) + 0.5) * 2.0**-52)
    pairs = zip(itertools.pairwise(starts), templates, strict=True)
    return [xp.reshape(draws[start:stop], template.shape) for (start, stop), template in pairs]
