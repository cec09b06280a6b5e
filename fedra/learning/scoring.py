"""One client's evaluation of some weights, which the driver traces into a client's work."""

from typing import Any, NamedTuple

import numpy as np

from fedra.language.computation import Computation
from fedra.language.decorators import array_computation
from fedra.language.operators import sequence_reduce
from fedra.learning import totals
from fedra.learning.model import Model, Objective
from fedra.types import Type
from fedra.types.inference import infer_type


class Scorer(NamedTuple):
    """The leaf that scores one batch, and whether the model draws at random in it."""

    objective: Objective
    leaf: Computation
    draws: bool

    @classmethod
    def of(cls, model: Model, batch: Type) -> "Scorer":
        objective = model.objective(batch)
        if objective.scorer is None:
            values = infer_type(objective.metric_sums.initial_values)
            types = "int64[2]", "int32", model.weights_type, batch, values
            leaf = objective.scoring_leaf().specialize(*types)
            objective.scorer = leaf, objective.draws_in(leaf)
        return cls(objective, *objective.scorer)

    def packed_totals(self, weights: Any, data: Any, seed: Any) -> Any:
        """What `totals_of` gives, packed for a sum over clients."""

        # This name and `advance` are part of the digest that sites approve, so they must stay.
        @array_computation
        def ledger_of(seen: totals.Totals) -> Any:
            return totals.pack_for_evaluation(seen)

        return ledger_of(self.totals_of(weights, data, seed))

    def totals_of(self, weights: Any, data: Any, seed: Any) -> Any:
        """The totals of a client's batches. With no seed, draws follow from a batch's contents."""
        objective = self.objective

        def advance(seen: Any, batch: Any) -> Any:
            own = seed
            if own is None:
                own = objective.seed_from_contents(batch) if self.draws else np.zeros(2, np.int64)
            values = totals.before_batch(objective, seen)
            forward = self.leaf(own, seen.batches, weights, batch, values)
            return totals.after_batch(objective, seen, batch, forward)

        return sequence_reduce(data, totals.zero(objective), advance)
