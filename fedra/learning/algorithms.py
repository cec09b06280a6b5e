"""The built-in algorithms. Each is a `Process` with a short client update, traced on the driver."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedra import ranges
from fedra.aggregators import Aggregator
from fedra.aggregators.tensors import as_float64, widened
from fedra.arrays import namespace as xp
from fedra.arrays.array import Array
from fedra.language.decorators import array_computation
from fedra.learning.constructors import to_model
from fedra.learning.example_privacy import ExamplePrivacy
from fedra.learning.model import Weights, precision_of, replaced
from fedra.learning.optimizers import LearningRate, sgd
from fedra.learning.penalties import proximal
from fedra.learning.process import Process
from fedra.learning.trainer import Trainer, Update
from fedra.learning.weight_names import Names


def fed_avg(
    model: Any,
    *,
    client_optimizer: Any,
    loss: Any = None,
    metrics: Any = None,
    class_weight: Mapping[int, float] | None = None,
    server_optimizer: Any = None,
    aggregator: Aggregator | None = None,
    local: Names | None = None,
    example_privacy: ExamplePrivacy | None = None,
) -> Process:
    """Federated averaging (McMahan et al., 2017): clients train, and their changes are averaged.

    With `adam`, `yogi` or `adagrad` as `server_optimizer`, it is FedOpt (Reddi et al., 2021).
    `class_weight` is as for `from_keras`. `Process` describes the other arguments, here and for the
    other algorithms.
    """

    def train(trainer: Trainer, weights: Any, state: Any, data: Any, seed: Any) -> Update:
        return trainer.train(weights, data, seed)

    return Process(
        to_model(model, loss, metrics, class_weight),
        train,
        client_optimizer=client_optimizer,
        server_optimizer=server_optimizer,
        aggregator=aggregator,
        local=local,
        example_privacy=example_privacy,
    )


def fed_sgd(
    model: Any,
    *,
    server_optimizer: Any,
    loss: Any = None,
    metrics: Any = None,
    class_weight: Mapping[int, float] | None = None,
    aggregator: Aggregator | None = None,
) -> Process:
    """FedSGD: each client sends the gradient over all its data, and the server takes one step."""

    def descend(trainer: Trainer, weights: Any, state: Any, data: Any, seed: Any) -> Update:
        return trainer.descend(weights, data, seed)

    return Process(
        to_model(model, loss, metrics, class_weight),
        descend,
        server_optimizer=server_optimizer,
        aggregator=aggregator,
    )


def fed_prox(
    model: Any,
    *,
    client_optimizer: Any,
    mu: float,
    loss: Any = None,
    metrics: Any = None,
    class_weight: Mapping[int, float] | None = None,
    server_optimizer: Any = None,
    aggregator: Aggregator | None = None,
    local: Names | None = None,
    example_privacy: ExamplePrivacy | None = None,
) -> Process:
    """FedProx (Li et al., 2020): `fed_avg` with a proximal term of strength `mu`.

    The term pulls each client's weights toward those that the server sent.
    """
    ranges.NON_NEGATIVE.check("mu", mu)

    def train(trainer: Trainer, weights: Any, state: Any, data: Any, seed: Any) -> Update:
        return trainer.train(weights, data, seed, penalty=proximal(weights, mu))

    return Process(
        to_model(model, loss, metrics, class_weight),
        train,
        client_optimizer=client_optimizer,
        server_optimizer=server_optimizer,
        aggregator=aggregator,
        local=local,
        example_privacy=example_privacy,
    )


def scaffold(
    model: Any,
    *,
    client_learning_rate: LearningRate,
    population: int,
    loss: Any = None,
    metrics: Any = None,
    class_weight: Mapping[int, float] | None = None,
    server_optimizer: Any = None,
    aggregator: Aggregator | None = None,
    local: Names | None = None,
    example_privacy: ExamplePrivacy | None = None,
) -> Process:
    """SCAFFOLD (Karimireddy et al., 2020, option II): control variates correct clients' drift.

    Each of the `population` clients keeps an estimate of its own gradient, and the server keeps
    their mean. The paper gives all clients the same weight. To do the same, pass
    `aggregator=aggregators.mean(weighted=False)`.
    """
    ranges.COUNT.check("population", population)

    def zeros(weights: Weights) -> Any:
        # A control variate is a sum of many small shifts, which 16-bit floats would round away.
        return tuple(np.zeros(w.shape, precision_of([w.dtype])) for w in weights.trainable)

    @array_computation
    def revise(own: Any, shared: Any, change: Any, steps: Array, rate: Array) -> Any:
        """The client's next control variate, and its contribution to the server's."""
        span = xp.astype(steps, xp.float64) * rate
        # A client that did not move has learned nothing about its gradient.
        shifts = [
            xp.where(span > 0, -c - d / xp.astype(span, d.dtype), xp.zeros_like(d))
            for c, d in zip(shared, map(widened, change), strict=True)
        ]
        return tuple(map(xp.add, own, shifts)), tuple(shift / population for shift in shifts)

    def train(trainer: Trainer, weights: Any, own: Any, data: Any, seed: Any) -> Update:
        correction = trainer.shared - own

        @array_computation
        def correction_penalty(trainable: Sequence[Array]) -> Any:
            """A linear penalty, whose gradient is the correction."""
            pairs = zip(map(widened, trainable), correction, strict=True)
            return sum(as_float64(xp.sum(w * c)) for w, c in pairs)

        update = trainer.train(weights, data, seed, penalty=correction_penalty)
        # A local weight has no drift to correct, and the server must learn nothing about it.
        change = replaced(update.change, trainer._local, (own[at] * 0 for at in trainer._local))
        own, shared_change = revise(
            own, trainer.shared, change, update.totals.batches, trainer.learning_rate
        )
        return update.replace(state=own, shared_change=shared_change)

    return Process(
        to_model(model, loss, metrics, class_weight),
        train,
        client_optimizer=sgd(client_learning_rate),
        client_state=zeros,
        shared_state=zeros,
        server_optimizer=server_optimizer,
        aggregator=aggregator,
        local=local,
        example_privacy=example_privacy,
    )
