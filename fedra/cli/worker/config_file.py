"""Reads a worker's configuration file, whose keys are its flags without the dashes.

Each value goes through its flag's own check. Text stays text, so a column may be called `no`.
"""

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import click
import yaml

from fedra.cli.parameters import LIST
from fedra.data.tables.readers.databases import is_url
from fedra.errors import FedraError
from fedra.executors.remote.credentials import checked_name

OTHER_DRIVERS = "*"

_MOST_BYTES = 2**20
_SOURCE = "source"
# What goes between the key and the value when a flag's entries are written as a mapping.
_SEPARATORS = {"type": ":"}

Options = Mapping[str, click.Option]


@attrs.frozen
class Section:
    """Some options, by the names of their parameters.

    Attributes:
        line: Where the section starts.
        lines: Where each of its keys stands.
    """

    values: Mapping[str, Any] = attrs.field(factory=dict)
    line: int | None = None
    lines: Mapping[str, int] = attrs.field(factory=dict)


@attrs.frozen
class ConfigFile:
    """The contents of a file. With no `path`, there is no file, and all is empty.

    Attributes:
        datasets: For each, its own options. Its sources are among those, as `files`.
        drivers: For each, its own options. None if any driver has the general ones.
    """

    path: Path | None = None
    general: Section = Section()
    datasets: Mapping[str, Section] = attrs.field(factory=dict)
    drivers: Mapping[str, Section] | None = None

    @contextlib.contextmanager
    def locating(self, own: Section = Section()) -> Iterator[None]:
        """Gives an error in the block the line of the first flag that it names, or of a section."""
        try:
            yield
        except (click.ClickException, FedraError, ValueError, OSError) as error:
            if isinstance(error, _MistakeError):
                raise
            text = error.format_message() if isinstance(error, click.ClickException) else str(error)
            lines = {**self.general.lines, **own.lines}
            named = (lines.get(key) for key in re.findall(r"--([a-z-]+)", text))
            if line := next(filter(None, named), own.line):
                raise _MistakeError(self.path, line, text) from None
            raise


class _MistakeError(click.ClickException):
    def __init__(self, path: Path | None, line: int, text: str) -> None:
        super().__init__(f"{path}, line {line}: {text}")


def read(path: Path, general: Options, of_dataset: Options, of_driver: Options) -> ConfigFile:
    """The options are those that each kind of section may have, by their keys."""
    reader = _Reader(path)
    entries = reader.entries(reader.root())
    data, drivers = entries.pop("data", None), entries.pop("drivers", None)
    sections = {"data": data, "drivers": drivers}
    section = reader.section(entries, general, None, [*general, *sections])
    return ConfigFile(
        path,
        attrs.evolve(
            section, lines={**section.lines, **{k: _line(x[0]) for k, x in sections.items() if x}}
        ),
        {} if data is None else reader.datasets(data[1], of_dataset),
        None if drivers is None else reader.drivers(drivers[1], of_driver),
    )


Entries = dict[str, tuple[yaml.Node, yaml.Node]]


@attrs.frozen
class _Reader:
    path: Path

    def root(self) -> yaml.Node:
        if self.path.stat().st_size > _MOST_BYTES:
            raise click.ClickException(f"{self.path} is over 1 MiB, so it is no configuration.")
        try:
            root = yaml.compose(self.path.read_bytes(), yaml.SafeLoader)
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise _MistakeError(self.path, line, f"This is not YAML: {error.problem}.") from None
        except (yaml.YAMLError, RecursionError):
            raise click.ClickException(f"{self.path} is not YAML. Save it as UTF-8.") from None
        if root is None:  # It may be half written, and would lift every rule.
            raise click.ClickException(f"{self.path} is empty.")
        return root

    def entries(self, node: yaml.Node) -> Entries:
        if not isinstance(node, yaml.MappingNode):
            raise self._mistake(node, "This should be lines of the form `key: value`.")
        entries: Entries = {}
        for key, value in node.value:
            if (name := self._text(key)) in entries:
                raise self._mistake(key, f"{name} is here twice. Keep one of the two.")
            entries[name] = key, value
        return entries

    def section(
        self, entries: Entries, options: Options, line: int | None, known: Sequence[str]
    ) -> Section:
        values = {}
        for name, (key, node) in entries.items():
            if name not in options:
                close = difflib.get_close_matches(name, known, n=1)
                advice = f"Did you mean {close[0]}?" if close else f"Use any of {', '.join(known)}."
                raise self._mistake(key, f"There is no option {name!r:.80} here. {advice}")
            values[str(options[name].name)] = self._value(name, options[name], node)
        return Section(values, line, {name: _line(key) for name, (key, _) in entries.items()})

    def datasets(self, node: yaml.Node, options: Options) -> dict[str, Section]:
        sections = {}
        for name, (key, own) in self.entries(node).items():
            entries = (
                self.entries(own) if isinstance(own, yaml.MappingNode) else {_SOURCE: (key, own)}
            )
            if _SOURCE not in entries or "=" in name:
                raise self._mistake(key, "A dataset needs a name without =, and a source.")
            sources = map(self._text, _items(entries.pop(_SOURCE)[1]))
            files = [f"{name}={x if is_url(x) else self._beside(x)}" for x in sources]
            section = self.section(entries, options, _line(key), [_SOURCE, *options])
            sections[name] = attrs.evolve(section, values={**section.values, "files": files})
        return sections

    def drivers(self, node: yaml.Node, options: Options) -> dict[str, Section]:
        sections = {}
        for name, (key, own) in self.entries(node).items():
            try:
                checked = name if name == OTHER_DRIVERS else checked_name(name)
            except ValueError as error:
                raise self._mistake(key, str(error)) from None
            entries = {} if _is_blank(own) else self.entries(own)
            sections[checked] = self.section(entries, options, _line(key), list(options))
        return sections

    def _value(self, name: str, option: click.Option, node: yaml.Node) -> Any:
        given: Any
        if isinstance(node, yaml.MappingNode) and name in _SEPARATORS:
            pairs = self.entries(node).items()
            given = [f"{key}{_SEPARATORS[name]}{self._text(value)}" for key, (_, value) in pairs]
        elif option.type is LIST:
            is_list = isinstance(node, yaml.SequenceNode)
            items = list(map(self._text, _items(node))) if is_list else self._text(node)
            given = [items] if option.multiple else items
        elif option.multiple:
            given = list(map(self._text, _items(node)))
        else:
            given = self._text(node)
        if isinstance(option.type, click.Path):
            given = list(map(self._beside, given)) if option.multiple else self._beside(given)
        if name == "approve" and not given:  # As a flag that is left out, it would allow anything.
            raise self._mistake(
                node, "approve needs at least one file. To allow any, leave it out."
            )
        try:
            return option.type_cast_value(click.get_current_context(silent=True), given)  # type: ignore[arg-type]
        except click.BadParameter as error:
            raise self._mistake(node, f"Invalid value for {name}: {error.message}") from None

    def _text(self, node: yaml.Node) -> str:
        if not isinstance(node, yaml.ScalarNode):
            raise self._mistake(node, "This should be one value, and not several.")
        if _is_blank(node):
            raise self._mistake(node, 'A value is missing. For empty text, write "".')
        return str(node.value)

    def _beside(self, text: str) -> str:
        """A relative path starts at the file's own folder."""
        return text if text == "-" else str(self.path.parent / Path(text).expanduser())

    def _mistake(self, node: yaml.Node, text: str) -> _MistakeError:
        return _MistakeError(self.path, _line(node), text)


def _items(node: yaml.Node) -> list[yaml.Node]:
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _is_blank(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not (node.value or node.style)


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1
