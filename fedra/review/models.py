"""Summarizes the models in a program from their ops and the shapes of their weights."""

import contextlib
from collections.abc import Iterable, Iterator

from fedra.formats.effects import ARRAY_FORMAT
from fedra.ir.leaf import Leaf
from fedra.ir.program import Function, functions_in
from fedra.review import leaves, wording
from fedra.review.flows import Flow, Trait, count_of, declared
from fedra.review.inputs import has_rows
from fedra.review.leaves import opaque
from fedra.review.trail import Layer, TooMuchWorkError, Trail


def models_in(function: Function) -> Iterator[tuple[str, list[str]]]:
    """For each leaf that is a model, a heading and a line for each of its layers or ops."""
    trail = Trail()
    for leaf in _leaves_in(function):
        if not leaves.can_follow(leaf):
            counts = opaque.op_counts(leaf).most_common()
            heading = f"{opaque.kind_of(leaf)} of {wording.counted(len(leaf.payload), 'byte')}"
            yield heading, [f"{count:,} x {wording.quoted(op)}" for op, count in counts]
        elif leaf.format != ARRAY_FORMAT and (layers := _layers_of(leaf, trail)):
            weights = sum(count_of(layer.shape) or 0 for layer in layers)
            heading = f"a model with {wording.counted(weights, 'weight')} in these layers"
            yield f"{heading}, not counting biases and scales", list(map(_describe, layers))


def _leaves_in(function: Function) -> Iterable[Leaf]:
    return (each for each in functions_in(function) if isinstance(each, Leaf))


def _layers_of(leaf: Leaf, trail: Trail) -> list[Layer]:
    """Follows a leaf by itself. An argument of a fixed size is taken for weights."""
    parameter, arguments = leaf.type_signature.parameter, []
    for position, atom in enumerate(parameter.atoms if parameter else ()):
        weights = Flow(traits=Trait.DRIVER, weight=position)
        arguments.append(declared(Flow(traits=Trait.DATA) if has_rows(atom) else weights, atom))
    trail.forget_layers()
    with contextlib.suppress(TooMuchWorkError):
        leaves.follow(leaf, arguments, trail)
        return list(trail.layers.values())
    return [*trail.layers.values(), Layer("further operations, too many to follow")]


def _describe(layer: Layer) -> str:
    match layer:
        case Layer(shape=None):
            return layer.kind
        case Layer("dense", (inputs, outputs)):
            return f"dense, from {inputs} values to {outputs}"
        case Layer("embedding", (count, width)):
            return f"embedding of {count} items in {width} values each"
    return f"{layer.kind}, with weights of {wording.by(layer.shape or ())}"
