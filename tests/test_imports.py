"""Modules import one another in one direction, and at the top unless that would load a library."""

import ast
import functools
import graphlib
import sys
from pathlib import Path

import fedra

ROOT = Path(fedra.__file__).parent
SOURCES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported_by(node):
    if isinstance(node, ast.Import):
        return {alias.name for alias in node.names}
    if isinstance(node, ast.ImportFrom):
        whole = {f"{node.module}.{alias.name}" for alias in node.names}
        is_ours = node.module.partition(".")[0] == "fedra"
        return {name if name in SOURCES or not is_ours else node.module for name in whole}
    return set()


@functools.cache
def tree_of(module):
    return ast.parse(SOURCES[module].read_text())


def imports_within(node):
    return set().union(*map(imported_by, ast.walk(node)))


@functools.cache
def libraries_loaded_by(module):
    if module not in SOURCES:
        is_standard = module.partition(".")[0] in sys.stdlib_module_names
        is_slow = module == "importlib.metadata"
        return set() if is_standard and not is_slow else {module}
    at_top = set().union(*map(imported_by, tree_of(module).body))
    return set().union(*map(libraries_loaded_by, at_top))


def test_no_modules_import_each_other():
    graph = {module: imports_within(tree_of(module)) - {module} for module in SOURCES}
    assert SOURCES.keys() <= set(graphlib.TopologicalSorter(graph).static_order())


def test_an_import_inside_a_function_defers_a_library():
    needless = {
        (module, imported)
        for module in SOURCES
        for node in ast.walk(tree_of(module))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
        for imported in imports_within(node)
        if libraries_loaded_by(imported) <= libraries_loaded_by(module)
    }
    assert not needless
