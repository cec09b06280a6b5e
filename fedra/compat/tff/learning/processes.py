"""The classes of TFF's learning process and of its parts."""

from collections import OrderedDict
from typing import Any, NamedTuple

import fedra as fd
from fedra.compat.dataset_replays import replaying_datasets
from fedra.compat.tff.templates import IterativeProcess, MeasuredProcess
from fedra.errors import TypeCheckError
from fedra.types.relations import member_of


class LearningAlgorithmState(NamedTuple):
    """The state of a composed process: the weights, and the state of each of its four parts."""

    global_model_weights: Any
    distributor: Any
    client_work: Any
    aggregator: Any
    finalizer: Any


class LearningProcessOutput(NamedTuple):
    state: Any
    metrics: Any


class ClientResult(NamedTuple):
    update: Any
    update_weight: Any


class _Tunable(IterativeProcess):
    """A process with settings in its state, which can be read and changed between rounds."""

    def _keep_hparams(self, getter: fd.Computation | None, setter: fd.Computation | None) -> None:
        state = member_of(self.state_type)
        self._getter = getter or fd.federated_computation(lambda state: OrderedDict(), state)
        hparams = self._getter.specialize(state).type_signature.result
        self._setter = setter or fd.federated_computation(
            lambda state, hparams: state, state, hparams
        )

    @property
    def get_hparams(self) -> fd.Computation:
        return self._getter

    @property
    def set_hparams(self) -> fd.Computation:
        return self._setter


class LearningProcess(_Tunable):
    """A process whose `next` takes a state and the clients' data, and gives a state and metrics."""

    def __init__(
        self,
        initialize_fn: fd.Computation,
        next_fn: fd.Computation,
        get_model_weights: fd.Computation,
        set_model_weights: fd.Computation,
        *,
        get_hparams_fn: fd.Computation | None = None,
        set_hparams_fn: fd.Computation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn)
        _require_placements(self, [fd.SERVER, fd.CLIENTS], [fd.SERVER, fd.SERVER])
        _require_container(next_fn.type_signature.result, LearningProcessOutput)
        self._next = replaying_datasets(next_fn)
        self._get_weights = get_model_weights.specialize(member_of(self.state_type))
        self._set_weights = set_model_weights
        self._keep_hparams(get_hparams_fn, set_hparams_fn)

    @property
    def get_model_weights(self) -> fd.Computation:
        return self._get_weights

    @property
    def set_model_weights(self) -> fd.Computation:
        return self._set_weights


class DistributionProcess(MeasuredProcess):
    """The part that takes the server's weights to the clients."""

    def __init__(self, initialize_fn: fd.Computation, next_fn: fd.Computation) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        _require_placements(self, [fd.SERVER, fd.SERVER], [fd.SERVER, fd.CLIENTS, fd.SERVER])


class _TunablePart(_Tunable, MeasuredProcess):
    def __init__(
        self,
        initialize_fn: fd.Computation,
        next_fn: fd.Computation,
        *,
        get_hparams_fn: fd.Computation | None = None,
        set_hparams_fn: fd.Computation | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        place = fd.CLIENTS if isinstance(self, ClientWorkProcess) else fd.SERVER
        _require_placements(self, [fd.SERVER, place, place], [fd.SERVER, place, fd.SERVER])
        if place is fd.CLIENTS:
            _require_container(member_of(next_fn.type_signature.result.children[1]), ClientResult)
        self._keep_hparams(get_hparams_fn, set_hparams_fn)


class ClientWorkProcess(_TunablePart):
    """The part that takes the weights and the data at each client, and gives a `ClientResult`."""


class FinalizerProcess(_TunablePart):
    """The part that takes the server's weights and the aggregate, and gives the next weights."""


def _require_placements(
    process: IterativeProcess, taken: list[fd.types.Placement], given: list[fd.types.Placement]
) -> None:
    sides = zip(
        ("take", "return"), process.next.type_signature.children, (taken, given), strict=True
    )
    for verb, type_, expected in sides:
        if [getattr(child, "placement", None) for child in type_.children] != expected:
            raise TypeCheckError(
                f"The next_fn of a {type(process).__name__} must {verb} {len(expected)} values, at "
                f"{', '.join(map(str, expected))}, but the type there is {type_}."
            )


def _require_container(type_: fd.Type, container: type) -> None:
    if getattr(type_, "container", None) is not container:
        raise TypeCheckError(f"next_fn must give a {container.__name__}, but gives {type_}.")
