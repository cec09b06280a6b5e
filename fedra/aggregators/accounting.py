"""Adds up the privacy that rounds have spent, in Rényi divergences. The manual has the argument."""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from fedra import extras
from fedra.data.site_functions.participation import Participation


class Charge(NamedTuple):
    """What one round costs.

    Attributes:
        noise_multiplier: That of the round's Gaussian noise.
        sampling_rate: Each client's chance of being drawn.
        tipping_chance: A bound on the chance that the other clients fall so that drawing one more
            decides whether they take part. The round then does not hide that it was drawn.
    """

    noise_multiplier: float
    sampling_rate: float
    tipping_chance: float = 0.0


def epsilon_of(rounds: Mapping[Charge, int], delta: float) -> float:
    """The epsilon, at `delta`, of so many rounds of each kind."""
    orders = _orders()
    total = sum((count * _divergences(c) for c, count in rounds.items()), np.zeros(len(orders)))
    return float(library().rdp.compute_epsilon(orders, total, delta)[0])


def tipping_chance(participation: Participation, rate: float) -> float:
    """The `Charge.tipping_chance` of a round. It follows from the sites' sizes and rules alone."""
    if participation.can_be_late:
        return 1.0
    sites = tuple((turnout.eligible, turnout.sufficient) for turnout in participation.turnouts)
    return _tipping_chance(sites, participation.fewest_sites, rate) if sites else 0.0


def library() -> Any:
    return extras.require("dp_accounting", extra="privacy", purpose="Differential privacy")


@functools.lru_cache(maxsize=64)
def _tipping_chance(sites: tuple[tuple[int, int], ...], fewest_sites: int, rate: float) -> float:
    """The worst case over the sites at which the one client may be."""
    from scipy.stats import binom

    def chance_at(own: tuple[int, int], others: Iterable[tuple[int, int]]) -> float:
        neighbours, sufficient = own[0] - 1, own[1]
        # Some of its neighbours are drawn, but perhaps with too few rows to do without it.
        needed_here = binom.pmf(np.arange(1, sufficient), neighbours, rate).sum()
        if fewest_sites == 1:
            return float(needed_here)
        # Entry k is the chance that exactly k sites are sure to take part without it.
        sure = np.ones(1)
        for count, least in [(neighbours, sufficient), *others]:
            chances = binom.cdf(least - 1, count, rate), binom.sf(least - 1, count, rate)
            sure = np.convolve(sure, chances)[:fewest_sites]
        return float(needed_here + sure.sum())

    counts = collections.Counter(sites)
    chances = [
        chance_at(site, (counts - collections.Counter([site])).elements())
        for site in counts
        if site[1] <= site[0]
    ]
    return min(1.0, max(chances, default=0.0))


@functools.cache
def _orders() -> np.ndarray:
    return library().rdp.RdpAccountant().orders


@functools.lru_cache
def _divergences(charge: Charge) -> np.ndarray:
    """The divergence that a round adds at each order."""
    accounting, orders = library(), _orders()
    noise, rate, tipping = charge
    event = accounting.PoissonSampledDpEvent(rate, accounting.GaussianDpEvent(noise))
    hidden = accounting.rdp.RdpAccountant().compose(event).rdp
    if not tipping:
        return hidden
    # exp((order - 1) * divergence) is jointly convex, so for a mixture it is at most the mean.
    with np.errstate(divide="ignore", invalid="ignore"):
        gaussian = orders * (orders - 1) / (2 * noise**2)
        seen = np.logaddexp(np.log1p(-rate), np.log(rate) + gaussian)
        mixed = np.logaddexp(np.log1p(-tipping) + (orders - 1) * hidden, np.log(tipping) + seen)
    return np.fmin(mixed, seen) / (orders - 1)
