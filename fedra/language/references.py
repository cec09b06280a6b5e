"""Finds what the code of a user's function refers to, before the driver traces it."""

import contextlib
import dis
import functools
import inspect
import itertools
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
# Called with no arguments, these take their seed from the operating system.
_SELF_SEEDING = {"default_rng", "Random", "RandomState", "SeedSequence", "PCG64", "Philox"}
_SYSTEM_SOURCES = {"secrets", "SystemRandom", "urandom"}
_LIBRARIES = {
    *("fedra", "flax", "jax", "keras", "numpy", "optax", "peft", "scipy", "tensorflow", "torch"),
    *("transformers", *sys.stdlib_module_names),
}
_MAX_CONTAINER_LENGTH = 64


class References:
    """A search for the libraries and the random generators that a function can reach.

    It follows the names in the function's code into the user's other functions and objects.

    Attributes:
        libraries: The top-level packages of the modules, functions and objects that it found.
        names: The global names and the attributes that the user's code uses.
        generators: The generators that it found.
        uses_system_entropy: Whether the code gets random numbers from the operating system, where
            there is no state to watch.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.libraries: set[str] = set()
        self.names: set[str] = set()
        self.generators: set[Any] = set()
        self.uses_system_entropy = False
        seen = {}
        pending: list[tuple[Any, frozenset[str]]] = [(function, frozenset())]
        while pending:
            value, names = pending.pop()
            if (id(value), names) not in seen:
                seen[id(value), names] = value  # While it lives, nothing else can get its id.
                pending.extend(self._visit(value, names))

    def _visit(self, value: Any, names: frozenset[str]) -> list[tuple[Any, frozenset[str]]]:
        """The values to visit after this one, for code that uses these names of attributes."""
        kind = type(value)  # A lazy module would load itself if asked for its `__class__`.
        parts: list[Any] = []
        self.libraries.add(_package_of(value))
        if issubclass(kind, random.SystemRandom):
            self.uses_system_entropy = True
        elif issubclass(kind, _GENERATORS):
            self.generators.add(value)
        elif kind is types.FunctionType:
            return self._visit_function(value)
        elif kind in (types.MethodType, types.BuiltinMethodType):
            function: Any = getattr(value, "__func__", None)
            if not inspect.ismodule(value.__self__):
                names = _names_in(function.__code__) if _is_user_function(function) else frozenset()
                parts = [value.__self__, function]
        elif kind is functools.partial:
            parts = [value.func, *value.args, *value.keywords.values()]
        elif kind in (dict, list, tuple):
            if len(value) <= _MAX_CONTAINER_LENGTH:
                parts = list(value.values() if kind is dict else value)
        elif kind is types.ModuleType:
            parts = [vars(value)[name] for name in names & vars(value).keys()]
        elif kind is types.SimpleNamespace or not _is_in_library(kind.__module__):
            for name in (*names, "__call__", "call", "forward"):
                part = inspect.getattr_static(value, name, None)
                parts.append(types.MethodType(part, value) if inspect.isfunction(part) else part)
        return [(part, names) for part in parts if part is not None]

    def _visit_function(self, function: Any) -> list[tuple[Any, frozenset[str]]]:
        if not _is_user_function(function):
            return [(vars(function).get("__wrapped__"), frozenset())]
        names, steps = _names_in(function.__code__), _instructions_in(function.__code__)
        if names & _SYSTEM_SOURCES or _seeds_from_the_system(steps):
            self.uses_system_entropy = True
        self.names |= names
        imported = (step.argval for step in steps if step.opname == "IMPORT_NAME")
        self.libraries.update(name.partition(".")[0] for name in imported)
        loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        parts = [function.__globals__[name] for name in loaded & function.__globals__.keys()]
        parts += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                parts.append(cell.cell_contents)
        return [(part, names) for part in parts]


def _package_of(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        module = vars(value).get("__name__")
    else:
        is_definition = issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)
        module = value.__module__ if is_definition else kind.__module__
    return str(module).partition(".")[0]


def _is_user_function(function: Any) -> bool:
    return inspect.isfunction(function) and not _is_in_library(function.__globals__.get("__name__"))


def _is_in_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _code_within(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and that of the functions and comprehensions that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_within(constant)


def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(name for each in _code_within(code) for name in each.co_names)


def _instructions_in(code: types.CodeType) -> list[dis.Instruction]:
    steps = itertools.chain.from_iterable(map(dis.get_instructions, _code_within(code)))
    return [step for step in steps if step.opname not in ("PRECALL", "PUSH_NULL")]


def _seeds_from_the_system(steps: list[dis.Instruction]) -> bool:
    """Whether the bytecode makes a generator without a seed, as `default_rng()` does."""
    return any(
        call.opname == "CALL" and call.arg == 0 and load.argval in _SELF_SEEDING
        for load, call in itertools.pairwise(steps)
    )
