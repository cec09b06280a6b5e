"""The pages that quote the code are current."""

import ast
import re
import runpy
from pathlib import Path

import fedra as fd
from fedra.compat import tff

ROOT = Path(__file__).parents[2]


def test_the_api_reference_is_current():
    built = runpy.run_path(str(ROOT / "docs" / "build_api.py"))["page"]()
    assert (ROOT / "docs" / "api.md").read_text() == built, "Run: make docs"
    assert all(f"`{name}`" in built or f"## fedra.{name}" in built for name in fd.__all__)


def test_the_page_of_errors_has_each_class_and_quotes_real_messages():
    page = (ROOT / "docs" / "errors.md").read_text()
    assert [name for name in fd.errors.__all__ if f"`{name}`" not in page] == []
    texts = [
        node.value
        for file in (ROOT / "fedra").rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    cells = re.findall(r'(?m)^\| (".*?") \|', page)
    quoted = [quote for cell in cells for quote in cell[1:-1].split('", "')]
    assert quoted
    assert [quote for quote in quoted if not any(quote in text for text in texts)] == []


def test_the_migration_guide_lists_each_name_of_the_tff_module():
    page = (ROOT / "docs" / "migration.md").read_text()
    modules = [tff.types, tff.templates, tff.framework, tff.structure, tff.tensorflow, tff.jax]
    modules += [tff, tff.backends.native, tff.backends.test]
    learning, simulation = tff.learning, tff.simulation
    modules += [tff.aggregators, simulation, simulation.datasets, learning, learning.algorithms]
    modules += [learning.metrics, learning.models, learning.optimizers, learning.templates]
    in_groups = re.compile(r"(federated|sequence)_.*|.*Type|.*Error")
    names = {name for module in modules for name in module.__all__}
    assert {n for n in names if not in_groups.fullmatch(n) and f"{n}`" not in page} == set()
