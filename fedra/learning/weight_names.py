"""Finds the weights that a user means by some names or patterns, on the driver."""

import difflib
import fnmatch
from collections.abc import Callable, Iterable, Sequence

from fedra.errors import TypeCheckError

Names = str | Iterable[str] | Callable[[str], bool]


def matching(wanted: Names, names: Sequence[str], argument: str) -> list[int]:
    """The positions of the names that are meant. `argument` is what an error calls `wanted`.

    A pattern stands for a weight, or for all those of a layer. It may have `*` and `?` in it.
    """
    if callable(wanted):
        tests = {"the function": wanted}
    else:
        patterns = [wanted] if isinstance(wanted, str) else wanted
        if not isinstance(patterns, Iterable) or not (patterns := list(patterns)):
            raise TypeCheckError(f"{argument} needs a name or a list of names, not {wanted!r:.80}.")
        tests = {repr(pattern): _test_for(str(pattern)) for pattern in patterns}
    found = set()
    for label, test in tests.items():
        if not (own := [position for position, name in enumerate(names) if test(name)]):
            nearest = difflib.get_close_matches(label, names, n=8, cutoff=0)
            raise TypeCheckError(
                f"{argument} has {label}, which matches no weight that it can take. "
                f"The names include {', '.join(nearest)}."
            )
        found.update(own)
    return sorted(found)


def _test_for(pattern: str) -> Callable[[str], bool]:
    forms = (pattern, f"{pattern}[./]*")
    return lambda name: name == pattern or any(fnmatch.fnmatchcase(name, x) for x in forms)
