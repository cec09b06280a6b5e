"""The sentences about a program's inputs and outputs, for a report and for a comparison."""

from collections.abc import Iterator

from fedra.ir.program import Function
from fedra.review import wording
from fedra.review.flows import Flow, Trait
from fedra.review.inputs import Input, Inputs
from fedra.review.outputs import Findings, Output, findings_of
from fedra.types import FunctionType, TensorType
from fedra.worker.policy import Release

HOW = {
    Release.SECURE_SUMS: "added up over the clients, and masked for a secure sum",
    Release.SUMS: "added up over the site's clients",
    Release.EXTREMES: "the least or greatest among the site's clients",
    Release.CUSTOM: "combined by the program's own code",
    Release.PER_CLIENT: "for each client, with its id",
}


def findings_if_runnable(function: Function) -> Findings | None:
    """None for a function that takes a computation, and so has no plan."""
    is_open = any(part.contains(FunctionType) for part in function.type_signature.children)
    return None if is_open else findings_of(function)


def describe_input(input_: Input) -> str:
    if not input_.is_per_client:
        return f"{wording.amount(*input_.types)} that the driver chooses"
    if not input_.has_rows:
        return f"{wording.amount(*input_.types)} for each client, such as its state or a seed"
    match input_.types:
        case (TensorType(dtype=dtype, shape=(None, *rest)),):
            return f"the site's data, {wording.amount(TensorType(dtype, rest))} in each row"
    return f"the site's data, {wording.amount(*input_.types)} at a time"


def describe_output(output: Output) -> str:
    return f"{wording.amount(output.type)}, {HOW[output.kind]}"


def origins(flow: Flow, inputs: Inputs) -> str:
    """What a value is computed from, as in `from "age" and the driver's "weights"`."""
    phrases = list(_origins(flow, inputs))
    return f"from {'; '.join(phrases)}" if phrases else "from no input"


def _origins(flow: Flow, inputs: Inputs) -> Iterator[str]:
    sources = inputs.among(flow.sources)
    if own := [x.name for x in sources if x.is_per_client]:
        yield wording.listed(own)
    if not any(x.has_rows for x in sources) and flow.counted:
        yield f"the number of rows in {wording.listed(x.name for x in inputs.among(flow.counted))}"
    if given := [x.name for x in sources if not x.is_per_client]:
        yield f"the driver's {wording.listed(given)}"
    elif Trait.DRIVER in flow.traits:
        yield "values that the driver chooses"
