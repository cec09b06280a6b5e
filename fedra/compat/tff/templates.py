"""`tff.templates`: processes, each a pair of computations that the driver calls in a loop."""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import attrs

import fedra as fd
from fedra.compat import missing_names
from fedra.errors import TypeCheckError
from fedra.types.relations import require_assignable

__all__ = [
    "AggregationProcess",
    "EstimationProcess",
    "IterativeProcess",
    "MeasuredProcess",
    "MeasuredProcessOutput",
    "chain_measured_processes",
    "concatenate_measured_processes",
]
__getattr__ = missing_names.getattr_for(__name__)


class IterativeProcess:
    """A pair of computations: `initialize()` makes a state, and `next` makes the next state.

    `next` takes the state and returns it, either alone or as the first element of a struct.
    """

    def __init__(
        self,
        initialize_fn: fd.Computation,
        next_fn: fd.Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        start, step = _signature(initialize_fn, "initialize_fn"), _signature(next_fn, "next_fn")
        if start.parameter is not None:
            raise TypeCheckError(f"initialize_fn must take nothing, but takes {start.parameter}.")
        if step.parameter is None:
            raise TypeCheckError("next_fn must take the state, but takes nothing.")
        if next_is_multi_arg and _first(step.parameter) is step.parameter:
            raise TypeCheckError(
                f"next_fn must take several arguments, but takes {step.parameter}."
            )
        if next_is_multi_arg is None:
            next_is_multi_arg = not step.parameter.is_assignable_from(start.result)
        state = _first(step.parameter) if next_is_multi_arg else step.parameter
        require_assignable(
            state, start.result, "As the state of next_fn, the result of initialize_fn"
        )
        if not state.is_assignable_from(step.result):
            require_assignable(state, _first(step.result), "The state that next_fn returns")
        self._initialize = initialize_fn
        self._next = next_fn
        self._state_type = state

    @property
    def initialize(self) -> fd.Computation:
        return self._initialize

    @property
    def next(self) -> fd.Computation:
        return self._next

    @property
    def state_type(self) -> fd.Type:
        return self._state_type


@attrs.frozen(eq=False)
class MeasuredProcessOutput:
    state: Any
    result: Any
    measurements: Any


class MeasuredProcess(IterativeProcess):
    """A process whose `next` returns a `MeasuredProcessOutput`."""

    def __init__(
        self,
        initialize_fn: fd.Computation,
        next_fn: fd.Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        output = next_fn.type_signature.result
        if not (isinstance(output, fd.StructType) and output.container is MeasuredProcessOutput):
            raise TypeCheckError(f"next_fn must return a MeasuredProcessOutput, not {output}.")
        require_assignable(self.state_type, _first(output), "The state that next_fn returns")


class AggregationProcess(MeasuredProcess):
    """A measured process that aggregates the clients' values, perhaps weighted, at the server."""

    def __init__(self, initialize_fn: fd.Computation, next_fn: fd.Computation) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg=True)
        arguments, output = (side.children for side in next_fn.type_signature.children)
        if len(arguments) < 2:
            raise TypeCheckError("next_fn must take the state and then the value to aggregate.")
        for what, type_, placement in [
            ("The state", initialize_fn.type_signature.result, fd.SERVER),
            ("The value to aggregate", arguments[1], fd.CLIENTS),
            ("The result of next_fn", output[1], fd.SERVER),
            ("The measurements", output[2], fd.SERVER),
        ]:
            if not (isinstance(type_, fd.FederatedType) and type_.placement is placement):
                raise TypeCheckError(f"{what} must be at {placement}, but is {type_}.")
        _require_placed(fd.StructType(arguments))

    @property
    def is_weighted(self) -> bool:
        return len(_arguments(self)) == 3


class EstimationProcess(IterativeProcess):
    """A process whose `report` gives an estimate from a state."""

    def __init__(
        self,
        initialize_fn: fd.Computation,
        next_fn: fd.Computation,
        report_fn: fd.Computation,
        next_is_multi_arg: bool | None = None,
    ) -> None:
        super().__init__(initialize_fn, next_fn, next_is_multi_arg)
        _signature(report_fn, "report_fn")
        self._report = report_fn.specialize(self.state_type)

    @property
    def report(self) -> fd.Computation:
        return self._report

    def map(self, map_fn: fd.Computation) -> "EstimationProcess":
        """The process that reports `map_fn` of this one's estimate."""
        _signature(map_fn, "map_fn")

        def report(state: Any) -> Any:
            return map_fn(self.report(state))

        report_fn = fd.federated_computation(report, self.state_type)
        return EstimationProcess(self.initialize, self.next, report_fn)


def chain_measured_processes(measured_processes: Mapping[str, MeasuredProcess]) -> MeasuredProcess:
    """One process that passes a value through each of these in turn."""

    def run(state: Any, values: Any) -> tuple[dict[str, Any], Any]:
        outputs = {}
        for name, process in measured_processes.items():
            outputs[name] = process.next(state[name], values)
            values = outputs[name].result
        return outputs, values

    return _composed(measured_processes, lambda types: next(iter(types.values())), run)


def concatenate_measured_processes(
    measured_processes: Mapping[str, MeasuredProcess],
) -> MeasuredProcess:
    """One process that runs these side by side, giving each the value under its name."""

    def run(state: Any, values: Any) -> tuple[dict[str, Any], Any]:
        outputs = {n: p.next(state[n], values[n]) for n, p in measured_processes.items()}
        return outputs, _map_values(outputs, lambda output: output.result)

    return _composed(measured_processes, fd.to_type, run)


def _composed(
    processes: Mapping[str, MeasuredProcess],
    type_of_values: Callable[[Mapping[str, fd.Type]], fd.Type],
    run: Callable[[Any, Any], tuple[dict[str, Any], Any]],
) -> MeasuredProcess:
    """One process of several. `run` steps them, and returns their outputs and the joint result."""
    if not processes or any(len(_arguments(process)) != 2 for process in processes.values()):
        raise TypeCheckError("Give at least one process, each taking a state and one value.")

    def initialize() -> Any:
        return fd.federated_zip(_map_values(processes, lambda process: process.initialize()))

    def step(state: Any, values: Any) -> MeasuredProcessOutput:
        outputs, result = run(state, values)
        return MeasuredProcessOutput(
            fd.federated_zip(_map_values(outputs, lambda output: output.state)),
            result,
            fd.federated_zip(_map_values(outputs, lambda output: output.measurements)),
        )

    start = fd.federated_computation(initialize)
    state = fd.FederatedType(
        _map_values(processes, lambda process: process.state_type.member), fd.SERVER
    )
    values = type_of_values(_map_values(processes, lambda process: _arguments(process)[1]))
    return MeasuredProcess(start, fd.federated_computation(step, state, values))


def _map_values(named: Mapping[str, Any], part: Callable[[Any], Any]) -> Mapping[str, Any]:
    return collections.OrderedDict((name, part(value)) for name, value in named.items())


def _signature(computation: Any, name: str) -> fd.FunctionType:
    if not isinstance(computation, fd.Computation):
        raise TypeCheckError(
            f"{name} must be a computation, not a {type(computation).__name__}. "
            "Decorate it with tff.federated_computation."
        )
    return computation.type_signature


def _arguments(process: IterativeProcess) -> tuple[fd.Type, ...]:
    parameter = process.next.type_signature.children[0]
    return parameter.children if isinstance(parameter, fd.StructType) else (parameter,)


def _first(type_: fd.Type) -> fd.Type:
    return type_.children[0] if isinstance(type_, fd.StructType) and type_.children else type_


def _require_placed(type_: fd.Type) -> None:
    if isinstance(type_, fd.StructType):
        for child in type_.children:
            _require_placed(child)
    elif not isinstance(type_, fd.FederatedType):
        raise TypeCheckError(f"next_fn must take only placed values, but takes {type_}.")
