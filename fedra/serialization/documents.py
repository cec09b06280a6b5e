"""Reads and writes the YAML files that people may edit, such as filters and compiler configs.

Each file names its format and version in a `format` line. Most drivers and workers never read one,
so `yaml` is imported on first use.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fedra.errors import FormatError
from fedra.paths import FilePath
from fedra.serialization.writing import write_atomically

T = TypeVar("T")


def write(path: FilePath, format_: str, content: dict[str, Any]) -> None:
    import yaml

    text = yaml.safe_dump({"format": format_, **content}, sort_keys=False, allow_unicode=True)
    write_atomically(path, [text.encode()])


def read(path: FilePath, format_: str, what: str, build: Callable[[dict[str, Any]], T]) -> T:
    """Checks the `format` line of a file, and gives what `build` makes of the rest.

    `build` raises `ValueError` or `TypeError` for bad content. `what` is what an error calls the
    file.
    """
    import yaml

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(Path(path).expanduser().read_bytes())
    try:
        root = loader.get_single_node()
        _refuse_duplicate_keys(root)
        document: Any = None if root is None else loader.construct_document(root)
        _check_format(document.pop("format", None) if isinstance(document, dict) else None, format_)
        return build(document)
    except (yaml.YAMLError, RecursionError, TypeError, ValueError) as error:
        problem = " ".join(getattr(error, "message", str(error)).split())
        raise FormatError(f"Cannot read the {what} {path}: {problem}") from None


def _check_format(found: Any, expected: str) -> None:
    if found == expected:
        return
    kind, _, version = str(found).partition("/")
    own_kind, _, own_version = expected.partition("/")
    is_newer = kind == own_kind and version.isdecimal() and int(version) > int(own_version)
    advice = f" Upgrade Fedra to read {found}." if is_newer else ""
    raise ValueError(f"it should have the line 'format: {expected}'.{advice}")


def _refuse_duplicate_keys(root: Any) -> None:
    """PyYAML would silently keep only the last of two equal keys."""
    pending = [] if root is None else [root]
    visited = set()
    while pending:
        node = pending.pop()
        if node.id == "scalar" or id(node) in visited:
            continue
        visited.add(id(node))
        if node.id == "sequence":
            pending += node.value
            continue
        seen = set()
        for key, value in node.value:
            if str(key.value) in seen:
                line = key.start_mark.line + 1
                raise ValueError(f"line {line} has the duplicate key {key.value}.")
            seen.add(str(key.value))
            pending.append(value)
