"""The aggregators that `tff.learning` recommends for model updates, with TFF's settings."""

import math
from collections.abc import Callable

from fedra.compat.tff import aggregators
from fedra.compat.tff.aggregators import AggregationFactory
from fedra.compat.tff.aggregators import PrivateQuantileEstimationProcess as Quantile


def robust_aggregator(
    *,
    zeroing: bool = True,
    clipping: bool = True,
    weighted: bool = True,
    debug_measurements_fn: Callable[[AggregationFactory], AggregationFactory] | None = None,
) -> AggregationFactory:
    """The mean, after zeroing extreme values and clipping large ones, both by adaptive norms."""
    factory: AggregationFactory = (
        aggregators.MeanFactory() if weighted else aggregators.UnweightedMeanFactory()
    )
    if debug_measurements_fn is not None:
        factory = debug_measurements_fn(factory)
    if clipping:
        norm = Quantile.no_noise(initial_estimate=1.0, target_quantile=0.8, learning_rate=0.2)
        factory = aggregators.clipping_factory(norm, factory)
    return _after_zeroing(factory) if zeroing else factory


def dp_aggregator(
    noise_multiplier: float, clients_per_round: float, zeroing: bool = True
) -> AggregationFactory:
    """An unweighted private mean with an adaptive norm. As in TFF, the zeroing has no noise."""
    private = aggregators.DifferentiallyPrivateFactory
    factory = private.gaussian_adaptive(noise_multiplier, clients_per_round)
    return _after_zeroing(factory) if zeroing else factory


def _after_zeroing(inner: AggregationFactory) -> AggregationFactory:
    norm = Quantile.no_noise(
        initial_estimate=10.0,
        target_quantile=0.98,
        learning_rate=math.log(10),
        multiplier=2.0,
        increment=1.0,
    )
    return aggregators.zeroing_factory(norm, inner)
