"""The privacy accountant, with which the driver adds up what a run's rounds have spent.

It counts in Rényi divergences. `docs/privacy.md` says why the result is an upper bound.
"""

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from fedra.data.site_functions.participation import Participation
from fedra.extras import require_dp_accounting


class Charge(NamedTuple):
    """The privacy cost of one round. The names of the fields are stored in checkpoints.

    Attributes:
        noise_multiplier: The standard deviation of the round's Gaussian noise, in clipping norms.
        sampling_rate: Each client's chance of being drawn.
        tipping_chance: An upper bound on the chance that drawing one client decides whether other
            clients take part, as when it brings its site up to `--min-rows`. Such a round does not
            hide that the client was drawn.
    """

    noise_multiplier: float
    sampling_rate: float
    tipping_chance: float = 0.0


class _Site(NamedTuple):
    """How many clients a site can draw from, and how many of them are sure to have enough rows."""

    eligible: int
    sufficient: int


def epsilon_of(rounds: Mapping[Charge, int], delta: float) -> float:
    """The epsilon at `delta` of a run, given how many of its rounds had each charge."""
    orders = _orders()
    total = np.zeros(len(orders))
    for charge, count in rounds.items():
        total += count * _divergences(charge)
    return float(require_dp_accounting().rdp.compute_epsilon(orders, total, delta)[0])


def tipping_chance(participation: Participation, rate: float) -> float:
    """The `Charge.tipping_chance` of a round. It follows from the sites' sizes and rules alone."""
    if participation.can_be_late:
        return 1.0
    sites = tuple(_Site(turnout.eligible, turnout.sufficient) for turnout in participation.turnouts)
    return _tipping_chance(sites, participation.fewest_sites, rate) if sites else 0.0


@functools.lru_cache(maxsize=64)
def _tipping_chance(sites: tuple[_Site, ...], fewest_sites: int, rate: float) -> float:
    """The tipping chance for a client at whichever site makes it largest."""
    from scipy.stats import binom

    def chance_at(own: _Site, others: Iterable[_Site]) -> float:
        neighbours = own.eligible - 1
        # Other clients of its site are drawn, but may have too few rows without this client.
        needed_here = binom.pmf(np.arange(1, own.sufficient), neighbours, rate).sum()
        if fewest_sites == 1:
            return float(needed_here)
        # Entry k is the chance that exactly k sites are sure to take part without this client.
        sure = np.ones(1)
        for count, least in [(neighbours, own.sufficient), *others]:
            chances = binom.cdf(least - 1, count, rate), binom.sf(least - 1, count, rate)
            sure = np.convolve(sure, chances)[:fewest_sites]
        return float(needed_here + sure.sum())

    counts = collections.Counter(sites)
    chances = [
        chance_at(site, (counts - collections.Counter([site])).elements())
        for site in counts
        if site.sufficient <= site.eligible
    ]
    return min(1.0, max(chances, default=0.0))


@functools.cache
def _orders() -> np.ndarray:
    return require_dp_accounting().rdp.RdpAccountant().orders


@functools.lru_cache
def _divergences(charge: Charge) -> np.ndarray:
    """The Rényi divergence that a round adds, at each order."""
    accounting, orders = require_dp_accounting(), _orders()
    noise, rate, tipping = charge
    event = accounting.PoissonSampledDpEvent(rate, accounting.GaussianDpEvent(noise))
    if_draw_hidden = accounting.rdp.RdpAccountant().compose(event).rdp
    if not tipping:
        return if_draw_hidden
    # The round is a mixture of one that hides the draw and one that shows it. The moment
    # exp((order - 1) * divergence) is jointly convex, so the mixture's is at most their mean.
    # These are the logarithms of the moments.
    with np.errstate(divide="ignore", invalid="ignore"):
        hidden = (orders - 1) * if_draw_hidden
        gaussian = orders * (orders - 1) / (2 * noise**2)
        shown = np.logaddexp(np.log1p(-rate), np.log(rate) + gaussian)
        mixed = np.logaddexp(np.log1p(-tipping) + hidden, np.log(tipping) + shown)
    return np.fmin(mixed, shown) / (orders - 1)
