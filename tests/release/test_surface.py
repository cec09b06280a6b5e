"""Every name, parameter and flag of the release still works as it was written then."""

import json

import pytest

from tests.release.stored import read_json
from tests.support.workers import run_python

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
KEYWORD = ("POSITIONAL_OR_KEYWORD", "KEYWORD_ONLY")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


@pytest.fixture(scope="module")
def today():
    """From another process, since importing `tff` adds methods to the core's types."""
    script = "import runpy; runpy.run_module('tests.release.surface', run_name='__main__')"
    return json.loads(run_python(script, is_forked=True))


def breaks_in_names(old, new, prefix=""):
    for name, was in old.items():
        path, now = prefix + name, new.get(name)
        if now is None:
            yield f"{path} is gone"
            continue
        if "parameters" in was:
            yield from (f"{path}: {problem}" for problem in breaks_in_call(was, now))
        if lost := set(was.get("bases", ())) - set(now.get("bases", ())):
            yield f"{path} no longer derives from {sorted(lost)}"
        if "abstract" in was and (added := set(now["abstract"]) - set(was["abstract"])):
            yield f"a subclass of {path} must now define {sorted(added)}"
        yield from breaks_in_names(was.get("members", {}), now.get("members", {}), f"{path}.")


def breaks_in_call(old, new):
    if old["is_async"] != new.get("is_async"):
        yield "it is no longer the same kind of function"
        return
    positional = [p for p in new["parameters"] if p["kind"] in POSITIONAL]
    by_keyword = {p["name"]: p for p in new["parameters"] if p["kind"] in KEYWORD}
    unmatched = [p for p in new["parameters"] if p["kind"] not in VARIADIC]
    for position, was in enumerate(old["parameters"]):
        if was["kind"] in VARIADIC:
            if not any(p["kind"] == was["kind"] for p in new["parameters"]):
                yield f"it no longer takes *{was['name']}"
            continue
        ways = []
        if was["kind"] in POSITIONAL:
            ways.append(positional[position] if position < len(positional) else None)
        if was["kind"] in KEYWORD:
            ways.append(by_keyword.get(was["name"]))
        now = ways[0]
        if now is None or now != ways[-1]:
            yield f"{was['name']} is gone, or cannot be passed as before"
            continue
        unmatched.remove(now)
        if "default" in was and was["default"] != now.get("default"):
            yield f"the default of {was['name']} is no longer {was['default']}"
    yield from (f"it now needs {p['name']}" for p in unmatched if "default" not in p)


def breaks_in_commands(old, new):
    for command, was in old.items():
        if command not in new:
            yield f"{command} is gone"
            continue
        before, after = _parameters(was), _parameters(new[command])
        for name, usage in before.items():
            if name not in after or not _accepts_as_much(after[name], usage):
                yield f"{command} {name} is gone, or has changed"
        for name, usage in after.items():
            if usage["is_required"] and name not in before:
                yield f"{command} now needs {name}"


def _parameters(command):
    return command["flags"] | {f"argument {n}": u for n, u in enumerate(command["arguments"], 1)}


def _accepts_as_much(new, old):
    return (
        new["values"] == old["values"]
        and new["is_repeatable"] >= old["is_repeatable"]
        and new["is_required"] <= old["is_required"]
        and (not new["choices"] or set(new["choices"]) >= set(old["choices"] or [None]))
        and (old["default"] in ("None", "...") or new["default"] == old["default"])
    )


def test_names_members_and_parameters(today):
    assert list(breaks_in_names(read_json("surface/names.json"), today["names"])) == []


def test_commands_and_flags(today):
    assert list(breaks_in_commands(read_json("surface/commands.json"), today["commands"])) == []


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda parameters: parameters.pop(1), "data is gone"),
        (lambda parameters: parameters.insert(0, parameters.pop(1)), "cannot be passed as before"),
        (lambda parameters: parameters[1].update(name="rows"), "cannot be passed as before"),
        (lambda parameters: parameters[1].update(kind="KEYWORD_ONLY"), "cannot be passed as"),
        (lambda parameters: parameters[-1].update(default="False"), "no longer True"),
        (lambda parameters: parameters.append({"name": "x", "kind": "KEYWORD_ONLY"}), "needs x"),
    ],
)
def test_the_comparison_notices_a_break(change, complaint):
    old, new = (read_json("surface/names.json") for _ in range(2))
    change(new["fedra.learning.fit"]["parameters"])
    assert complaint in next(breaks_in_names(old, new))
