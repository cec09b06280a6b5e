"""Ways to give types and arguments to a computation. `record_cases.py` tries them with TFF."""

import collections
import collections.abc

import numpy as np

Named = collections.OrderedDict
Pair = collections.namedtuple("Pair", "a b")
INT = np.int32

FUNCTIONS = {
    "()": lambda: 1,
    "(x)": lambda x: x,
    "(a, b)": lambda a, b: 10 * a + b,
    "(b, a)": lambda b, a: 10 * a + b,
    "(p, q)": lambda p, q: 10 * p + q,
    "(a, b=5)": lambda a, b=5: 10 * a + b,
    "(a, *, b)": lambda a, *, b: 10 * a + b,
    "(*args)": lambda *args: len(args),
}
TYPES = {
    "no types": (),
    "None": (None,),
    "one": (INT,),
    "two": (INT, INT),
    "a tuple": ((INT, INT),),
    "a tuple of one": ((INT,),),
    "a, b": (Named(a=INT, b=INT),),
    "a dict of b, a": ({"b": INT, "a": INT},),
    "a namedtuple": (Pair(INT, INT),),
    "partly named": ([INT, ("b", INT)],),
}
CALLS = {
    "f()": lambda f: f(),
    "f(1)": lambda f: f(1),
    "f(1, 2)": lambda f: f(1, 2),
    "f(1, b=2)": lambda f: f(1, b=2),
    "f(b=2, a=1)": lambda f: f(b=2, a=1),
    "f(p=1, q=2)": lambda f: f(p=1, q=2),
    "f(x=1)": lambda f: f(x=1),
    "f((1, 2))": lambda f: f((1, 2)),
    "f([1, 2])": lambda f: f([1, 2]),
    "f(Named(a=1, b=2))": lambda f: f(Named(a=1, b=2)),
    "f(Named(b=2, a=1))": lambda f: f(Named(b=2, a=1)),
    "f({'a': 1, 'b': 2})": lambda f: f({"a": 1, "b": 2}),
    "f({'b': 2, 'a': 1})": lambda f: f({"b": 2, "a": 1}),
    "f(Pair(1, 2))": lambda f: f(Pair(1, 2)),
    "f(Named(p=1, q=2))": lambda f: f(Named(p=1, q=2)),
}


def outcomes(tff):
    """For each pair of a function and types that is accepted, its signature and accepted calls."""
    found = {
        f"{parameters} with {kind}": attempt(outcome, tff, function, types)
        for parameters, function in FUNCTIONS.items()
        for kind, types in TYPES.items()
    }
    return {name: own for name, own in found.items() if own is not None}


def outcome(tff, function, types):
    computation = tff.tensorflow.computation(function, *types)
    results = {text: attempt(call, computation) for text, call in CALLS.items()}
    return {
        "type": str(attempt(getattr, computation, "type_signature")),
        **{text: shown(x) for text, x in results.items() if x is not None},
    }


def attempt(function, *args):
    try:
        return function(*args)
    except Exception:
        return None


def shown(result):
    """A result as text, with the names of its fields but not the class of its container."""
    if hasattr(result, "_asdict") and not isinstance(result, np.generic):
        result = attempt(result._asdict) or list(result)
    if isinstance(result, dict):
        return f"<{','.join(f'{name}={shown(x)}' for name, x in result.items())}>"
    if isinstance(result, collections.abc.Iterable):
        return f"<{','.join(map(shown, result))}>"
    return str(result)
