"""Finds where another engine would silently change what a TensorFlow leaf does.

Backends use it to refuse such a leaf, on a driver or a worker.
"""

import re
from collections.abc import Collection

from fedra.formats.effects import effectful_ops
from fedra.formats.operations import operations_in
from fedra.ir.leaf import Effect, Leaf

_SEEDED = re.compile(
    r"Stateless(Multinomial|Parameterized|Random|Sample|Shuffle|Truncated)|RandomIndexShuffle"
)
_NEEDS_TENSORFLOW = {
    Effect.EXTERNAL: "may reach outside the computation",
    Effect.LOCAL_STATE: "needs variables or tables",
    # Compiled code has the generator's first state built in, so all processes would draw the same.
    Effect.RANDOM: "has no seed, so its draws would repeat",
}


def why_it_would_differ(leaf: Leaf, allowed: Collection[str]) -> str | None:
    """The first difference that is not among those that the user has `allowed`, or None."""
    ops = list(effectful_ops(leaf).items())
    ops += [(found.op, Effect.NONE) for found in operations_in(leaf)]
    for op, effect in ops:
        if reason := why_op_would_differ(op, effect, allowed):
            return reason
    return None


def why_op_would_differ(op: str, effect: Effect, allowed: Collection[str]) -> str | None:
    if effect in _NEEDS_TENSORFLOW:
        return f"op {op} {_NEEDS_TENSORFLOW[effect]}"
    if effect is Effect.ASSERTION and "assertions" not in allowed:
        return f"op {op} would check nothing. To accept that, set allow='assertions'"
    if _SEEDED.match(op) and "random" not in allowed:
        return f"op {op} would draw other numbers. To accept that, set allow='random'"
    return None


def draws_numbers(leaf: Leaf) -> bool:
    """Whether a leaf draws random numbers, with or without a seed."""
    is_seeded = any(_SEEDED.match(found.op) for found in operations_in(leaf))
    return is_seeded or Effect.RANDOM in effectful_ops(leaf).values()
