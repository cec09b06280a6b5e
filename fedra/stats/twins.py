"""Computations that add up plainly, or securely if a site that they are called on requires that."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedra.attributes import cached_property
from fedra.language.computation import Computation, TypedComputation
from fedra.language.decorators import federated_computation
from fedra.language.held import HeldData
from fedra.language.operators import federated_sum
from fedra.stats.programs.secure import secure_sum
from fedra.types import Type

Sum = Callable[[Any], Any]


def with_secure_twin(*types: Any) -> Callable[[Callable[..., Any]], Computation]:
    """Like `federated_computation`, for a function that adds up with its parameter `add`."""

    def traced(function: Callable[..., Any], add: Sum) -> Computation:
        signature = inspect.signature(function)
        bound: Any = functools.wraps(function)(lambda *a, **named: function(*a, **named, add=add))
        others = [each for each in signature.parameters.values() if each.name != "add"]
        bound.__signature__ = signature.replace(parameters=others)
        return federated_computation(bound, *types)

    return lambda function: _Twins(
        traced(function, federated_sum), lambda: traced(function, secure_sum)
    )


class _Twins(Computation):
    """It is the plain computation, except in a call on data that needs the `secure` one."""

    def __init__(self, plain: Computation, make_secure: Callable[[], Computation]) -> None:
        functools.update_wrapper(self, plain, updated=())
        self._plain, self._make_secure = plain, make_secure

    @cached_property
    def secure(self) -> Computation:
        return self._make_secure()

    def specialize(self, *types: Any) -> Computation:
        return _Twins(self._plain.specialize(*types), lambda: self.secure.specialize(*types))

    def __repr__(self) -> str:
        return repr(self._plain)

    def _repr_html_(self) -> str | None:
        return self._plain._repr_html_() if isinstance(self._plain, TypedComputation) else None

    def _typed(self) -> TypedComputation:
        return self._plain._typed()

    def _resolve(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[TypedComputation, Any]:
        held = (each for each in (*args, *kwargs.values()) if isinstance(each, HeldData))
        is_secure = any(each._needs_secure_sums() for each in held)
        return (self.secure if is_secure else self._plain)._resolve(args, kwargs)

    def _closure_for(self, parameter: Type | None) -> Any:
        return self._plain._closure_for(parameter)

    def _declared_parameter(self) -> Type | None:
        return self._plain._declared_parameter()
