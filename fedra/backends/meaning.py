"""What another engine would change about a TensorFlow leaf without saying so."""

import re
from collections.abc import Collection

from fedra.graph.effects import effectful_ops
from fedra.graph.operations import operations_in
from fedra.ir.leaf import Effect, Leaf

_SEEDED = re.compile(
    r"Stateless(Multinomial|Parameterized|Random|Sample|Shuffle|Truncated)|RandomIndexShuffle"
)
_NEEDS_TENSORFLOW = {
    Effect.EXTERNAL: "may reach outside the computation",
    Effect.LOCAL_STATE: "needs variables or tables",
    # Compiled code has the generator's first state built in, so every process would draw alike.
    Effect.RANDOM: "has no seed, so its draws would repeat",
}


def why_it_would_differ(leaf: Leaf, allowed: Collection[str]) -> str | None:
    """`allowed` names the differences that the user accepts."""
    for op, effect in effectful_ops(leaf).items():
        if effect in _NEEDS_TENSORFLOW:
            return f"op {op} {_NEEDS_TENSORFLOW[effect]}"
        if effect is Effect.ASSERTION and "assertions" not in allowed:
            return f"op {op} would check nothing. To accept that, set allow='assertions'"
    seeded = next((found.op for found in operations_in(leaf) if _SEEDED.match(found.op)), None)
    if seeded and "random" not in allowed:
        return f"op {seeded} would draw other numbers. To accept that, set allow='random'"
    return None
