"""Runs an aggregator the way a user's own computation would."""

import numpy as np

import fedra as fd


class Runner:
    """Calls an aggregator on values of one type, and carries its state along."""

    def __init__(self, aggregator, value_type):
        self.state = aggregator.initialize()
        self._aggregator, self._type, self._calls = aggregator, fd.to_type(value_type), 0
        state_type = fd.tf_computation(lambda: self.state).type_signature.result

        @fd.federated_computation(
            fd.FederatedType(state_type, fd.SERVER),
            fd.FederatedType(self._type, fd.CLIENTS),
            "{float32}@CLIENTS",
            "{int64[2]}@CLIENTS",
            "uint64[?]@SERVER",
        )
        def aggregate(state, value, weight, seeds, entropy):
            return aggregator(state, value, weight, seeds=seeds, entropy=entropy)

        self.computation = aggregate

    def __call__(self, values, weights=None):
        self._calls += 1
        self.state, result, self.measurements = self.computation(
            self.state,
            values,
            np.ones(len(values)) if weights is None else weights,
            fd.client_seeds(self._calls),
            self._aggregator.entropy(self.state, self._type),
        )
        return result
