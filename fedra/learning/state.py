"""The state of training between rounds, which the driver keeps."""

from typing import Any

import attrs
import numpy as np

from fedra.aggregators.tensors import flatten, map_tensors
from fedra.errors import TypeCheckError
from fedra.language.state import ClientState
from fedra.learning.model import Weights, map_weights
from fedra.learning.privacy import Account
from fedra.learning.server_step import Server
from fedra.values import sealing
from fedra.values.device_arrays import DeviceArray


@attrs.frozen(eq=False, repr=False)
class State:
    """The state of training between rounds. A round gives a new one, and leaves the old unchanged.

    Attributes:
        round: How many rounds are done.
        aggregator: The aggregator's state.
        clients: The clients' own states, if the algorithm has them. With local weights, error
            feedback or DP-SGD, each is a dict that has the algorithm's own as `state`.
    """

    round: int
    _weights: Weights
    # Like the weights, these two may be on a device until they are read.
    _optimizer: Any
    aggregator: Any
    _shared: Any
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
    def optimizer(self) -> Any:
        """The server optimizer's state."""
        object.__setattr__(self, "_optimizer", to_host(self._optimizer))
        return self._optimizer

    @property
    def shared(self) -> Any:
        """What the algorithm shares with the clients beside the weights."""
        object.__setattr__(self, "_shared", to_host(self._shared))
        return self._shared

    @property
    def _has_local_weights(self) -> bool:
        member = None if self.clients is None else self.clients.type_signature.member
        return getattr(member, "names", ())[:2] == ("state", "local")

    @property
    def _server(self) -> Server:
        return Server(self._weights, self._optimizer, self.aggregator, self._shared)

    def __repr__(self) -> str:
        return f"<State after {self.round} rounds>"


def to_host(value: Any) -> Any:
    """A value with NumPy values in place of its tensors that are on a device."""
    if DeviceArray not in map(type, flatten(value)):
        return value
    return map_tensors(lambda x: np.array(x)[()] if isinstance(x, DeviceArray) else x, value)


def _writeable(weight: Any) -> np.ndarray:
    if isinstance(weight, DeviceArray):
        return np.array(weight)
    seal = sealing.seal_of(weight)
    return weight if seal is None or seal.is_lasting else weight.copy()


def require_state(state: Any) -> None:
    if not isinstance(state, State):
        raise TypeCheckError(
            f"Expected a state, but got a {type(state).__name__}. Pass process.initialize(), "
            "history.state, or the state from `state, metrics = process.next(state, data)`."
        )
