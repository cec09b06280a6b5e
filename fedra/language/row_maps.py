"""Makes the maps of a view part of the program that the view is passed to, on the driver.

So a map is fused with the rest of a client's work, and a site approves it with the program.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedra.data.arrangement import member_type, rows_in, rows_type
from fedra.data.viewable import Viewable
from fedra.data.views import Arrangement
from fedra.language import front_ends, operands
from fedra.language.arguments import Arguments, name_of
from fedra.language.operators import federated_map, federated_zip, sequence_map
from fedra.language.precision import in_precision_of
from fedra.language.tracing import Closure, Traced
from fedra.types import CLIENTS, FederatedType, StructType, Type, containers, to_type
from fedra.values.value import part_types


def seeded_leaf(function: Callable[..., Any], framework: str, rows: Type) -> Closure:
    """A leaf of a seed, a number and some rows, whose random draws follow from the first two.

    If the function has several parameters besides `seed`, the rows' fields are spread over them.
    """
    signature = inspect.signature(function)
    others = [each for each in signature.parameters.values() if each.name != "seed"]
    front_end, takes_seed = front_ends.front_end(framework), "seed" in signature.parameters

    def unseeded(*args: Any, **kwargs: Any) -> Any: ...

    unseeded.__signature__ = signature.replace(parameters=others)  # type: ignore[attr-defined]
    unseeded.__name__ = name_of(function)
    arguments = Arguments.of_types(unseeded, [rows])

    def with_seed(seed: Any, number: Any, rows: Any) -> Any:
        values = arguments.unpack(rows, containers.elements_of)
        with front_end.seeding(seed, number) as own:
            called = functools.partial(function, seed=own) if takes_seed else function
            return arguments.invoke(unseeded, values, through=called)

    with_seed.__name__ = name_of(function)
    types = [to_type("int64[2]"), to_type("int32"), rows]
    trace = getattr(front_end, "trace_seeded_leaf", front_end.trace_leaf)
    return trace(with_seed, Arguments.of_types(with_seed, types))


def type_before_maps(data: Viewable) -> FederatedType:
    """The type in which a program with the view's maps takes its rows."""
    raw = data._before_maps()
    rows = data._maps[0]._type_to_map(rows_type(raw._row_type(), raw._view.arrangement))
    return FederatedType(member_type(rows, raw._view.arrangement), CLIENTS)


def with_maps(closure: Closure, views: Mapping[int, Viewable]) -> Closure:
    """A program like another, which first maps some parts of its argument, by their positions."""
    declared = closure.type_signature.parameter
    assert declared is not None
    expected = part_types(declared)

    def rebuilt(type_: Type, given: Any, change: Callable[[int, Any], Any], build: Any) -> Any:
        positions = itertools.count()

        def visit(type_: Type, given: Any) -> Any:
            if isinstance(type_, StructType):
                parts = given.children if isinstance(given, Type) else given
                return build(type_, list(map(visit, type_.children, parts)))
            numbers = [next(positions) for _ in part_types(type_)]
            return change(numbers[0], given) if numbers and numbers[0] in views else given

        return visit(type_, given)

    def call(given: Any) -> Any:
        mapped = rebuilt(
            declared, given, lambda at, rows: _mapped(rows, views[at], expected[at]), _as_tuple
        )
        return operands.call_closure(closure, mapped)

    parameter = rebuilt(
        declared, declared, lambda at, _: type_before_maps(views[at]), StructType.with_children
    )
    return operands.trace_program(call, Arguments.of_parameter(parameter), closure.function.name)


def _as_tuple(_: StructType, parts: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(parts)


def _mapped(clients: Traced, data: Viewable, expected: Type) -> Traced:
    assert isinstance(expected, FederatedType)
    arrangement: Arrangement = data._view.arrangement
    wanted = rows_in(expected.member, arrangement)

    def map_rows(pair: Traced) -> Any:
        rows, seed = pair
        for number, function in enumerate(data._maps):
            rows = function._map_rows(seed, np.int32(number), rows)
        return in_precision_of(wanted, rows, "The result of map()")

    if arrangement.batch_size is None:
        return federated_map(map_rows, clients)
    if arrangement.has_row_count:
        return federated_zip((sequence_map(map_rows, clients[0]), clients[1]))
    return sequence_map(map_rows, clients)
