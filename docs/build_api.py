"""Writes `api.md` from the docstrings of all that Fedra exports. `make docs` runs it."""

import inspect
import re
import textwrap
from pathlib import Path

import fedra

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """\
# API reference

`make docs` builds this page from the docstrings. What neither this page nor the rest of the manual
describes may change in any release. [Migration](migration.md#the-tff-module) has the names of
`fedra.compat.tff`."""
# The other members of these classes serve Fedra itself, or only implement a protocol.
PROMISED_MEMBERS = {
    fedra.Type: ("is_assignable_from", "is_equivalent_to", "atoms", "contains"),
    fedra.aggregators.Wrapper: (),
    fedra.backends.Leaf: ("digest",),
    fedra.executors.Value: ("element",),
}
# Users are given these, so how they are made is not promised.
GIVEN = (
    fedra.Type,
    fedra.backends.Leaf,
    fedra.compiler.Artifact,
    fedra.compiler.Calibration,
    fedra.compiler.Partitioning,
    fedra.executors.Value,
    fedra.graph.Filter,
    fedra.graph.Node,
    fedra.learning.Evaluation,
    fedra.learning.History,
    fedra.learning.State,
    fedra.learning.Trainer,
    fedra.learning.Update,
)
PROTOCOLS = (fedra.backends.Backend, fedra.executors.Executor)


def page():
    modules = list(modules_from(fedra))
    index = ", ".join(f"[`{name}`](#{name.replace('.', '')})" for name, _ in modules)
    sections = [block for name, module in modules for block in section(name, module)]
    return "\n\n".join(filter(None, [INTRODUCTION, index, *sections])) + "\n"


def modules_from(module, name="fedra"):
    yield name, module
    for inner in module.__all__:
        if inspect.ismodule(getattr(module, inner)):
            yield from modules_from(getattr(module, inner), f"{name}.{inner}")


def section(name, module):
    yield from (f"## {name}", prose(module))
    for export in sorted(module.__all__, key=str.casefold):
        value = getattr(module, export)
        if inspect.ismodule(value):
            continue
        if not callable(value):
            yield from (f"### `{export}`", f"A constant of the class `{type(value).__name__}`.")
            continue
        yield from (f"### `{export}`", heading(export, value), prose(value))
        listed = members(value) if inspect.isclass(value) else []
        yield "Members:" if listed else ""
        for member, definition in listed:
            text = textwrap.indent(prose(definition), "  ")
            yield f"- **`{call(member, definition)}`**\n{text}".rstrip()


def heading(name, value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        return (
            "Derives from " + " and ".join(f"`{base.__name__}`" for base in value.__bases__) + "."
        )
    is_abstract = inspect.isabstract(value) or getattr(value, "_is_protocol", False)
    if is_abstract or value in GIVEN:
        return ""
    return "```text\n" + textwrap.fill(call(name, value), 100, subsequent_indent="    ") + "\n```"


def members(kind):
    if issubclass(kind, tuple(PROMISED_MEMBERS)):
        return [(name, getattr(kind, name)) for name in PROMISED_MEMBERS.get(kind, ())]
    if issubclass(kind, BaseException) or (kind not in PROTOCOLS and implements_a_protocol(kind)):
        return []
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("fedra."):
            found |= {n: value for n, value in vars(base).items() if n[0] != "_" or n == "__call__"}
    return [(name, value) for name, value in found.items() if is_behaviour(value)]


def implements_a_protocol(kind):
    return hasattr(kind, "create_call") or hasattr(kind, "why_not")


def is_behaviour(value):
    kinds = (property, classmethod, staticmethod, fedra.attributes.cached_property)
    return inspect.isfunction(value) or isinstance(value, kinds)


def call(name, value):
    """A signature without annotations, which are written for type checkers."""
    value = getattr(value, "__func__", value)
    if not callable(value):
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    # An object's address, and attrs' mark for a default that is computed, say nothing.
    text = re.sub(r"=(<[^>]*>|NOTHING)", "=...", str(inspect.Signature(parameters)))
    return f"{'async ' if inspect.iscoroutinefunction(value) else ''}{name}{text}"


def prose(value):
    """A docstring as Markdown: its `Args:` and `Attributes:` become lists."""
    text = inspect.cleandoc(getattr(value, "__func__", value).__doc__ or "")

    def listed(match):
        entries = re.sub(r"(?m)^(\S+): ", r"- `\1`: ", textwrap.dedent(match[2]))
        return f"{match[1]}:\n\n{entries.replace('    ', '  ')}"

    text = re.sub(r"(?m)^(Args|Attributes|Raises):\n((?:    .*\n?)+)", listed, text)
    return text.replace("Args:", "Arguments:")


if __name__ == "__main__":
    PAGE.write_text(page())
