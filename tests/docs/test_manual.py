"""The code in the manual runs, and prints what its comments say."""

import contextlib
import os
import pkgutil
import re
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support import forks
from tests.support.workers import free_address, run_python

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    *(f"docs/{name}.md" for name in ("language", "runtimes", "data", "errors")),
    *(f"docs/{name}.md" for name in ("tutorial", "migration", "extending", "formats")),
    *(f"docs/{name}.md" for name in ("learning", "aggregators", "backends", "secure-sums")),
    *(f"docs/{name}.md" for name in ("models", "privacy", "compilation", "architecture")),
    *(f"docs/{name}.md" for name in ("pytorch", "jax", "algorithms", "tables", "statistics")),
]


def blocks(page, language):
    return "\n".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```$", (ROOT / page).read_text()))


def promised_output(code):
    return re.findall(r"(?m)^ *print\(.*\)  # (.*)$", code)


@pytest.mark.parametrize("page", PAGES)
def test_python_examples(page, tmp_path):
    code = blocks(page, "python")
    printed = run_python(code, cwd=tmp_path, is_forked=True).splitlines()
    assert printed == promised_output(code)


def test_the_ray_example(tmp_path):
    code = blocks("docs/ray.md", "python")
    printed = run_python(code, cwd=tmp_path, is_isolated=True).splitlines()
    assert printed == promised_output(code)


def test_the_deployment_guide(tmp_path):
    script = blocks("docs/deployment.md", "sh")
    for address in set(re.findall(r"127\.0\.0\.1:\d+", script)):
        script = script.replace(address, free_address())
    path = f"{forks.python().parent}{os.pathsep}{os.environ['PATH']}"
    # With a pipe, the workers of a script that has failed would keep the test waiting.
    with (
        (tmp_path / "output").open("w") as file,
        subprocess.Popen(
            ["bash", "-ec", script],
            cwd=tmp_path,
            env=os.environ | {"PATH": path},
            stdout=file,
            start_new_session=True,
        ) as shell,
    ):
        try:
            shell.wait(timeout=280)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    output = (tmp_path / "output").read_text()
    assert shell.returncode == 0
    printed = iter(output.splitlines())
    assert all(line in printed for line in promised_output(script)), output
    for site in ("east", "west", "north"):
        log = (tmp_path / site / "audit.jsonl").read_text()
        assert all(f'"event": "{event}"' in log for event in ("requested", "released", "reloaded"))
    assert output.count("listening on") == 3


def test_the_architecture_names_functions_that_exist():
    page = (ROOT / "docs/architecture.md").read_text()
    packages = "language|runtime|executors|worker|backends|planner|values"
    names = re.findall(rf"`((?:{packages})\.[\w.]+)`", page)
    assert len(names) >= 12
    for name in names:
        assert pkgutil.resolve_name(f"fedra.{name}")


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", linked.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], (
                    anchor
                )
