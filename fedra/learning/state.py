"""Where training stands."""

from typing import Any

import attrs
import numpy as np

from fedra.errors import TypeCheckError
from fedra.language.state import ClientState
from fedra.learning.model import Weights
from fedra.learning.privacy import Account
from fedra.learning.rounds import Server
from fedra.values import sealing


@attrs.frozen(eq=False, repr=False)
class State:
    """A round gives a new state, and leaves the old one as it was.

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
        # Rounds pass weights on sealed, to spare the copies. Whoever asks for them may write.
        writeable = Weights(*(tuple(map(_writeable, group)) for group in self._weights))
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
