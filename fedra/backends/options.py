"""Reads the options of backends from keywords or command-line text, on a driver or a worker."""

import contextlib
import numbers
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import attrs

_SEPARATOR = "+"


@attrs.frozen
class Values:
    """The set of valid values of an option.

    Attributes:
        read: Converts what the user gave, or raises `ValueError` or `TypeError` if it is not valid.
    """

    description: str
    read: Callable[[Any], Any]


def option(values: Values, default: Any, description: str) -> Any:
    """An attrs field for one option of a backend. `fedra backends show` prints its description."""
    return attrs.field(default=default, metadata={"values": values, "description": description})


def lockstep_option() -> Any:
    return option(FLAG, True, "Whether clients take their steps together, where that is quicker.")


class Configured:
    """The base class of a backend that has options, which are attrs fields made by `option`."""

    name: ClassVar[str]

    def __new__(cls, **options: Any) -> Self:
        known = [field.name for field in options_of(cls)]
        if unknown := [name for name in options if name not in known]:
            raise ValueError(
                f"{cls.name} cannot honour the option {unknown[0]!r}. "
                f"Its options are {', '.join(known)}."
            )
        return super().__new__(cls)

    def __attrs_post_init__(self) -> None:
        for field in options_of(type(self)):
            given, values = getattr(self, field.name), field.metadata["values"]
            try:
                if given is not field.default:
                    object.__setattr__(self, field.name, values.read(given))
            except (TypeError, ValueError):
                raise ValueError(
                    f"{self.name} cannot honour {field.name}={given!r}. Use {values.description}."
                ) from None

    def __str__(self) -> str:
        """The backend as `--backends` takes it, without the options that have their defaults."""
        given = ((field, getattr(self, field.name)) for field in options_of(type(self)))
        changed = (f"{f.name}={as_text(value)}" for f, value in given if value != f.default)
        return ":".join([self.name, *changed])


def options_of(backend_class: type) -> list["attrs.Attribute[Any]"]:
    fields = attrs.fields(backend_class) if attrs.has(backend_class) else ()
    return [field for field in fields if "values" in field.metadata]


def parse(text: str) -> tuple[str, dict[str, str]]:
    """The name and options in text such as `litert:threads=2:kernels=builtin`."""
    name, colon, rest = text.strip().partition(":")
    settings = [part.partition("=") for part in re.split(r":(?=\w+=)", rest)] if colon else []
    options = {key: value for key, _, value in settings}
    if len(options) < len(settings) or not all(equals for _, equals, _ in settings):
        raise ValueError(f"{text!r} should be NAME:OPTION=VALUE:..., with each option only once.")
    return name, options


def as_text(value: Any) -> str:
    if isinstance(value, tuple):
        return _SEPARATOR.join(map(as_text, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def one_of(*choices: str) -> Values:
    return Values(f"one of {', '.join(choices)}", lambda given: choices[choices.index(given)])


def any_of(*choices: str) -> Values:
    def read(given: Any) -> tuple[str, ...]:
        return tuple(sorted(set(map(one_of(*choices).read, _listed(given)))))

    return Values(f"any of {', '.join(choices)}", read)


def _listed(given: str | Iterable[Any]) -> list[Any]:
    return list(filter(None, given.split(_SEPARATOR)) if isinstance(given, str) else given)


def _flag(given: Any) -> bool:
    text = str(given).lower()
    if text not in ("true", "false"):
        raise ValueError
    return text == "true"


def _count(given: Any) -> int:
    is_whole = isinstance(given, str | numbers.Integral) and not isinstance(given, bool)
    if not (is_whole and 1 <= int(given) <= 256):
        raise ValueError
    return int(given)


def _path(given: Any) -> Path:
    if not os.fspath(given):
        raise ValueError
    return Path(given).expanduser().absolute()


def _file(given: Any) -> Path:
    if not _path(given).is_file():
        raise ValueError
    return _path(given)


def _folder(given: Any) -> Path:
    with contextlib.suppress(OSError):
        _path(given).mkdir(0o700, parents=True, exist_ok=True)
    if not _path(given).is_dir():
        raise ValueError
    return _path(given)


def _settings(given: Any) -> tuple[str, ...]:
    pairs = [f"{k}={v}" for k, v in given.items()] if hasattr(given, "items") else _listed(given)
    if not all(re.fullmatch(r"[^=]+=.*", pair) for pair in pairs):
        raise ValueError
    return tuple(pairs)


def _devices(given: Any) -> tuple[str, ...]:
    found = [re.fullmatch(r"/?(?:device:)?([A-Za-z_]+(?::\d+)?)", name) for name in _listed(given)]
    if not found or None in found:
        raise ValueError
    return tuple(dict.fromkeys(match[1].upper() for match in found if match))


def devices_named(names: Sequence[str], count_of: Callable[[str], int]) -> list[str]:
    """Expands each name that is only a kind, such as GPU, to all the devices of that kind."""
    devices = []
    for name in names:
        if ":" in name:
            devices.append(name)
        else:
            devices += [f"{name}:{n}" for n in range(max(1, count_of(name)))]
    return devices


def devices_present(count_of: Callable[[str], int]) -> list[str]:
    return [f"{kind}:{n}" for kind in ("CPU", "GPU", "TPU") for n in range(count_of(kind))]


FLAG = Values("true or false", _flag)
COUNT = Values("a whole number from 1 to 256", _count)
FILE = Values("a file that exists", _file)
FOLDER = Values("a folder that exists or can be made", _folder)
PATH = Values("a path", os.fspath)
SETTINGS = Values("a mapping, or text such as a=1+b=2", _settings)
DEVICES = Values("a kind such as GPU, a device such as CPU:1, or several", _devices)
