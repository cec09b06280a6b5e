"""`tff.aggregators`: factories of aggregation processes, with TFF's states and measurements."""

from fedra.compat import missing_names
from fedra.compat.tff.aggregators.basic import MeanFactory, SumFactory, UnweightedMeanFactory
from fedra.compat.tff.aggregators.factories import (
    AggregationFactory,
    UnweightedAggregationFactory,
    WeightedAggregationFactory,
    as_weighted_aggregator,
)
from fedra.compat.tff.aggregators.privacy import DifferentiallyPrivateFactory
from fedra.compat.tff.aggregators.quantiles import PrivateQuantileEstimationProcess
from fedra.compat.tff.aggregators.robust import clipping_factory, zeroing_factory

__all__ = [
    "AggregationFactory",
    "DifferentiallyPrivateFactory",
    "MeanFactory",
    "PrivateQuantileEstimationProcess",
    "SumFactory",
    "UnweightedAggregationFactory",
    "UnweightedMeanFactory",
    "WeightedAggregationFactory",
    "as_weighted_aggregator",
    "clipping_factory",
    "zeroing_factory",
]
__getattr__ = missing_names.getattr_for(__name__)
