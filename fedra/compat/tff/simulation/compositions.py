"""Has a computation make the clients' datasets itself, for example from their ids."""

from typing import Any

import fedra as fd
from fedra.compat.tff.templates import IterativeProcess
from fedra.errors import TypeCheckError


def compose_dataset_computation_with_computation(
    dataset_computation: fd.Computation, computation_body: fd.Computation
) -> fd.Computation:
    """`computation_body`, but for each client's dataset it takes what that is to be made from."""
    source, dataset = (
        dataset_computation.type_signature.parameter,
        dataset_computation.type_signature.result,
    )
    if source is None or not isinstance(dataset, fd.SequenceType):
        raise TypeCheckError(
            "dataset_computation must take an argument and give a sequence, but its type is "
            f"{dataset_computation.type_signature}."
        )
    original = computation_body.type_signature.parameter or fd.StructType([])
    matches = []

    def takes_dataset(type_: fd.Type) -> bool:
        return isinstance(type_, fd.FederatedType) and type_.member.is_assignable_from(dataset)

    def with_source(type_: fd.Type) -> fd.Type:
        if isinstance(type_, fd.StructType):
            return type_.with_children(map(with_source, type_.children))
        if not takes_dataset(type_):
            return type_
        matches.append(type_)
        return fd.FederatedType(source, fd.CLIENTS)

    def with_dataset(type_: fd.Type, value: Any) -> Any:
        if isinstance(type_, fd.StructType):
            return tuple(map(with_dataset, type_.children, value))
        return fd.federated_map(dataset_computation, value) if takes_dataset(type_) else value

    def run_on_datasets(param: Any) -> Any:
        return computation_body(with_dataset(original, param))

    parameter = with_source(original)
    if len(matches) != 1:
        raise TypeCheckError(
            f"The computation must take {dataset} at the clients once, but takes {original}."
        )
    return fd.federated_computation(run_on_datasets, parameter)


def compose_dataset_computation_with_iterative_process(
    dataset_computation: fd.Computation, process: IterativeProcess
) -> IterativeProcess:
    """The process whose `next` is composed in that way."""
    step = compose_dataset_computation_with_computation(dataset_computation, process.next)
    return IterativeProcess(process.initialize, step)


def compose_dataset_computation_with_learning_process(
    dataset_computation: fd.Computation, process: Any
) -> Any:
    """The same for a learning process, which keeps its other computations."""
    from fedra.compat.tff.learning.processes import LearningProcess  # It imports Keras.

    return LearningProcess(
        process.initialize,
        compose_dataset_computation_with_computation(dataset_computation, process.next),
        process.get_model_weights,
        process.set_model_weights,
        get_hparams_fn=process.get_hparams,
        set_hparams_fn=process.set_hparams,
    )
