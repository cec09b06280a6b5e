"""Describes the public names and the command line as plain data. As a script, it prints JSON."""

import asyncio
import contextlib
import inspect
import json
import re

import click

import fedra as fd
import fedra.cli
import fedra.types
from fedra.compat import tff


def describe():
    modules = {"fedra": fd, "fedra.cli": fedra.cli, "fedra.types": fedra.types}
    names = {}
    for name, module in {**modules, "fedra.compat.tff": tff}.items():
        names |= _exports(name, module)
    for name, value in _returned_objects().items():
        names[name] = {"members": _members(type(value))}
    return {"names": names, "commands": dict(_commands("fedra", fedra.cli.main))}


def _exports(prefix, module):
    found = {}
    for name in module.__all__:
        value, path = getattr(module, name), f"{prefix}.{name}"
        if inspect.ismodule(value):
            found |= _exports(path, value)
        elif inspect.isclass(value):
            found[path] = _class(value)
        else:
            found[path] = _function(value) if inspect.isfunction(value) else {}
    return found


def _returned_objects():
    """Users are given these and the manual describes them, but their classes are not exported."""
    total = fd.federated_computation(fd.federated_sum, "{int32}@CLIENTS")
    with fd.local() as runtime:
        result = asyncio.run(runtime.run(total, [1]))
    return {
        "fedra.held(...)": fd.held("name"),
        "runtime.run(...)": result,
        "runtime.run(...).report": result.report,
        "runtime.run(...).report.stages[...]": result.report.stages[0],
        "runtime.run(...).report.workers[...]": next(iter(result.report.workers.values())),
    }


def _class(kind):
    described = {"members": _members(kind), "abstract": sorted(_abstract_methods(kind))}
    if issubclass(kind, BaseException):
        described["bases"] = [base.__name__ for base in kind.__mro__[1:-2]]
    with contextlib.suppress(ValueError):  # It inherits a built-in's, which has no signature.
        described |= _function(kind)
    return described


def _abstract_methods(kind):
    return getattr(kind, "__abstractmethods__", ())


def _members(kind):
    """Methods, properties, fields, and the attributes that methods assign to."""
    members = {}
    for base in reversed(kind.__mro__):
        if not base.__module__.startswith("fedra"):
            continue
        source = ""
        with contextlib.suppress(OSError, TypeError):
            source = inspect.getsource(base)
        for name in [*inspect.get_annotations(base), *re.findall(r"self\.(\w+)\b.* = ", source)]:
            members.setdefault(name, {})
        for name, member in vars(base).items():
            function = getattr(member, "__func__", member)
            members[name] = _function(function) if inspect.isfunction(function) else {}
    return {
        name: member
        for name, member in sorted(members.items())
        if not name.startswith("_") or name == "__call__"
    }


def _function(function):
    parameters = [
        {"name": parameter.name, "kind": parameter.kind.name} | _default(parameter.default)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    return {"parameters": parameters, "is_async": inspect.iscoroutinefunction(function)}


def _default(value):
    if value is inspect.Parameter.empty:
        return {}
    is_plain = value is None or isinstance(value, bool | int | float | str | tuple)
    return {"default": repr(value) if is_plain and repr(value) != "NOTHING" else "..."}


def _commands(path, command):
    context = click.Context(command)
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    options = [p for p in command.params if isinstance(p, click.Option) and not p.hidden]
    flags = {flag: _usage(p) for p in options for flag in [*p.opts, *p.secondary_opts]}
    yield path, {"arguments": list(map(_usage, arguments)), "flags": flags}
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from _commands(f"{path} {name}", command.get_command(context, name))


def _usage(parameter):
    described = parameter.to_info_dict()
    return {
        "values": 0 if described.get("is_flag") else parameter.nargs,
        "is_repeatable": parameter.multiple,
        "is_required": parameter.required,
        "choices": list(map(str, described["type"].get("choices", ()))),
        **_default(described["default"]),
    }


if __name__ == "__main__":
    print(json.dumps(describe()))  # noqa: T201
