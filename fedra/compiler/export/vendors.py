"""Compiles a .tflite model for a vendor's chip with LiteRT's apply-plugin tool, on the driver."""

import collections
import contextlib
import importlib
import importlib.util
import os
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from fedra.backends.edge.litert.editing import Editor
from fedra.backends.offloading import SubgraphReport
from fedra.compiler.export import dispatching
from fedra.compiler.export.builds import Build
from fedra.compiler.export.chips import VENDORS, Chip
from fedra.compiler.failures import ToolError
from fedra.errors import BackendError, FormatError
from fedra.extras import how_to_install
from fedra.formats import litert_models
from fedra.types import TensorType

_ON_CPU = "--intel_openvino_graph_backends=cpu"
_STATISTICS = re.compile(r"subgraph<(\d+)>, selected (\d+) ops\D+(\d+) ops\D+(\d+) partitions")
_LIBRARY_MISSING = re.compile(
    "Loaded 0 plugins|cannot open shared object|Failed to load|for offline or cross compilation"
)
# OpenVINO computes in bfloat16 where the processor has that.
_TOLERANCE = 0.05


def build(model: bytes, chip: Chip) -> Build:
    count = len(Editor(model).tree.subgraphs)
    if wrong := [index for index in chip.subgraphs if index not in range(count)]:
        raise BackendError(f"There is no subgraph {wrong[0]!r}. The model has 0 to {count - 1}.")
    folders = [*_sdk_folders(chip), _package("ai_edge_litert")]
    paths = [*map(str, folders), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory(prefix="fedra-") as scratch:
        source, target = Path(scratch, "source.tflite"), Path(scratch, "compiled.tflite")
        source.write_bytes(model)
        command = _command(chip, source, target)
        log = f"LD_LIBRARY_PATH={shlex.quote(os.pathsep.join(paths))} {shlex.join(command)}\n"
        if chip.sdk is not None and not chip.sdk.is_dir():
            raise ToolError(f"The SDK is missing: there is no folder {chip.sdk}.", f"{log}Not run.")
        done = subprocess.run(
            command,
            env=environment | {"TMPDIR": scratch},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        log += done.stdout.decode(errors="replace")
        compiled = target.read_bytes() if target.exists() else b""
    if done.returncode:
        raise ToolError(_cause(chip, log, done.returncode), log)
    try:
        is_same = _port_types(compiled) == _port_types(model)
    except FormatError:
        raise ToolError("The vendor's compiler wrote something that is not a model.", log) from None
    if not is_same:
        raise ToolError("The vendor's compiler changed the model's inputs or outputs.", log)
    runs_here = chip.maker == "intel" and _ON_CPU in chip.flags
    run = dispatching.runner(compiled, environment) if runs_here else None
    return Build(compiled, run, _TOLERANCE, _reports(log, compiled), log)


def tool() -> Path:
    return _package("ai_edge_litert") / "tools/apply_plugin_main"


def _command(chip: Chip, source: Path, target: Path) -> list[str]:
    vendor = VENDORS[chip.maker]
    return [
        str(tool()),
        *("--cmd=apply", "--err=--", f"--model={source}", f"--o={target}"),
        f"--libs={_package('ai_edge_litert') / 'vendors' / vendor.folder / 'compiler'}",
        f"--soc_manufacturer={vendor.name}",
        f"--soc_model={chip.model.lower() if chip.maker == 'mediatek' else chip.model}",
        *([f"--subgraphs={','.join(map(str, chip.subgraphs))}"] if chip.subgraphs else []),
        *chip.flags,
    ]


def _sdk_folders(chip: Chip) -> list[Path]:
    folders = [] if chip.sdk is None else [chip.sdk]
    if chip.sdk is None:
        # The package is empty if it could not download the SDK when it was built.
        with contextlib.suppress(ImportError, NotImplementedError, OSError, TypeError):
            package = importlib.import_module(VENDORS[chip.maker].sdk_package)
            folders.append(Path(package.path_to_sdk_libs()))
    if chip.maker == "intel" and importlib.util.find_spec("openvino"):
        folders.append(_package("openvino") / "libs")
    return folders


def _package(name: str) -> Path:
    """The folder of a package, found without importing it, since OpenVINO's sends telemetry."""
    spec = importlib.util.find_spec(name)
    assert spec is not None
    return Path(str(spec.origin)).parent


def _cause(chip: Chip, log: str, status: int) -> str:
    vendor = VENDORS[chip.maker].name
    advice = "Pass the folder of its libraries as sdk."
    if chip.maker == "intel":
        advice += f" For CPU mode, add the flag {_ON_CPU}. {how_to_install('openvino')}"
    if _LIBRARY_MISSING.search(log):
        return f"The SDK for {vendor} is missing, or cannot be loaded. {advice}"
    first = re.search(r"(?m)^ERROR: (?:\[\S+\] |ERROR: )*(\w.{0,200})", log)
    said = f" It said: {first[1].rstrip('.')}." if first else ""
    unsure = " It was given no sdk, which may be the cause." if chip.sdk is None else ""
    return f"The compiler for {vendor} failed with status {status}.{said}{unsure}"


def _port_types(model: bytes) -> list[list[TensorType]]:
    return [[port.type for port in side] for side in litert_models.ports_of(model)]


def _reports(log: str, compiled: bytes) -> tuple[SubgraphReport, ...]:
    editor, reports = Editor(compiled), []
    for found in _STATISTICS.findall(log):
        index, offloaded, total, partitions = map(int, found)
        ops = editor.tree.subgraphs[index].operators if index < len(editor.tree.subgraphs) else ()
        names = (name for name in map(editor.name_of, ops or ()) if name != dispatching.OP)
        reasons = collections.Counter(f"the plugin did not select op {name}" for name in names)
        reports.append(
            SubgraphReport(f"subgraph {index}", offloaded, total, partitions, dict(reasons))
        )
    return tuple(reports)
