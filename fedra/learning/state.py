"""The state of training between rounds, which the driver keeps."""

from typing import Any

import attrs
import numpy as np

from fedra.errors import TypeCheckError
from fedra.language.state import ClientState
from fedra.learning.model import Weights, map_weights
from fedra.learning.privacy import Account
from fedra.learning.rounds import Server
from fedra.values import sealing


@attrs.frozen(eq=False, repr=False)
class State:
    """The state of training between rounds. A round gives a new one, and leaves the old unchanged.

    Attributes:
        round: How many rounds are done.
        optimizer: The server optimizer's state.
        aggregator: The aggregator's state.
        shared: What the algorithm shares with the clients beside the weights.
        clients: The clients' own states, if the algorithm has them.
    """

    round: int
    _weights: Weights
    optimizer: Any
    aggregator: Any
    shared: Any
    clients: ClientState | None
    # The privacy that has been spent, if the aggregator is private.
    _account: Account | None = None

    @classmethod
    def _of(
        cls, round_: int, server: Server, clients: ClientState | None, account: Account | None
    ) -> "State":
        return cls(round_, *server, clients, account)

    @property
    def weights(self) -> Weights:
        """The `trainable` and the `non_trainable` weights.

        Frozen weights that take a megabyte or more together are read-only, since states share them.
        """
        # Between rounds the weights are sealed, which avoids copying them. The caller may write
        # to what it gets here, so the sealed arrays are replaced by copies.
        writeable = map_weights(_writeable, self._weights)
        object.__setattr__(self, "_weights", writeable)
        return writeable

    @property
    def _server(self) -> Server:
        return Server(self._weights, self.optimizer, self.aggregator, self.shared)

    def __repr__(self) -> str:
        return f"<State after {self.round} rounds>"


def _writeable(weight: np.ndarray) -> np.ndarray:
    seal = sealing.seal_of(weight)
    return weight if seal is None or seal.is_lasting else weight.copy()


def require_state(state: Any) -> None:
    if not isinstance(state, State):
        raise TypeCheckError(
            f"Expected a state, but got a {type(state).__name__}. Pass process.initialize(), "
            "history.state, or the state from `state, metrics = process.next(state, data)`."
        )
