"""Compiles a model ahead of time on the driver, and checks the file before writing it."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from fedra.backends.compiling import inputs_of
from fedra.backends.edge.iree import IREE
from fedra.backends.edge.litert import rewriting
from fedra.backends.offloading import SubgraphReport
from fedra.backends.protocol import Backend
from fedra.compiler.calibration import pipeline
from fedra.compiler.calibration.pipeline import Calibration
from fedra.compiler.config import Config
from fedra.compiler.export import checking, for_iree, for_litert, vendors
from fedra.compiler.export.builds import Build, Runner
from fedra.compiler.export.logs import logging_failure, write_log
from fedra.compiler.export.targets import Target, target_of
from fedra.compiler.models import to_computation
from fedra.compiler.quantization.layers import QuantizationPlan
from fedra.errors import BackendError, TypeCheckError
from fedra.formats import litert_models
from fedra.formats.effects import LITERT_FORMAT, TENSORFLOW_FORMAT
from fedra.graph.view import tensorflow_leaf
from fedra.ir.leaf import Leaf
from fedra.language.computation import Computation
from fedra.paths import FilePath
from fedra.serialization.writing import write_atomically
from fedra.types import FunctionType
from fedra.values.reading import to_python
from fedra.values.value import Value

# These are relative to the largest result. In int8, a difference of one step in an early layer can
# change the rounding in later ones.
_TOLERANCES = {"float32": 0.0, "float16": 0.03, "bfloat16": 0.1, "int8": 0.1}


@attrs.frozen(eq=False, repr=False)
class Artifact:
    """A file that `compile` has written.

    Attributes:
        path: Where the file is.
        size: Its size in bytes.
        type_signature: The file takes and gives the tensors of these types, in order.
        precision: "int8" if any of it is quantized, and otherwise the float type.
        is_compared: Whether it ran here and agreed with the model. If not, it was only read back.
        subgraphs: For a chip, the partition statistics of the vendor's plugin, in the form of
            `Partitioning.subgraphs`.
        calibration: The result of the compiler's stages, if the model is a TensorFlow graph.
    """

    path: Path
    size: int
    type_signature: FunctionType
    precision: str
    is_compared: bool
    subgraphs: tuple[SubgraphReport, ...]
    calibration: Calibration | None
    _source: Computation
    _run: Runner | None

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the compiled model once, as a trial, on the arguments that the original takes."""
        if self._run is None:
            raise BackendError(f"{self.path} is for other hardware, so it cannot run here.")
        call = self._source._prepare(args, kwargs)
        with logging_failure(f"Cannot run {self.path}.", None):
            results = self._run(call.argument.parts if call.argument else ())
        return to_python(Value(call.result_type, results))

    def __repr__(self) -> str:
        check = "It ran here, and agrees with the model" if self.is_compared else "It was not run"
        facts = f"{self.path}: {self.size:,} bytes, {self.precision}, {self.type_signature}"
        return "\n".join([facts, f"{check}.", *map(str, self.subgraphs)])


def compile(  # noqa: A001 - users reach it as fd.compiler.compile
    model: Any,
    path: FilePath,
    *,
    backend: str | Backend = "litert",
    data: Any = None,
    config: Config | None = None,
    input_type: Any = None,
    integer_ports: bool = False,
    architecture: str | None = None,
    chip_maker: str | None = None,
    chip_model: str | None = None,
    sdk: FilePath | None = None,
    subgraphs: Iterable[int] = (),
    flags: Iterable[str] = (),
    check: bool = True,
) -> Artifact:
    """Writes a .tflite file or an IREE module. If anything fails, `path` is left as it was.

    Args:
        model: A leaf, a file of one, anything that `from_model` takes, or a `Calibration`.
        path: The file to write.
        backend: "litert" or "iree", with any options.
        data: The data to `calibrate` on, for an int8 model. Without it the model stays in float.
        config: The stages and transforms.
        input_type: A narrower type for the parameter. IREE and chips need fixed shapes, and take
            an open first size to be 1.
        integer_ports: Whether an int8 model takes and gives int8, with no float at either end.
        architecture: For IREE: "host", "x86_64", "aarch64", "riscv64", "vmvx", "cuda" or "vulkan".
        chip_maker: For a vendor's plugin of LiteRT: "google", "intel", "mediatek" or "qualcomm".
        chip_model: The chip, as its maker names it, such as "LNL" or "SM8650".
        sdk: The folder of the vendor's libraries.
        subgraphs: The numbers of the subgraphs that the plugin may take. By default, all.
        flags: More flags for the command line of IREE or of the plugin.
        check: Whether to run the result on made-up inputs and compare, where this machine can.
    """
    output = _output(path, model)
    if isinstance(model, Calibration) and (data is not None or config is not None):
        raise ValueError("A calibration has had its data and config already. Leave those out.")
    calibration = model if isinstance(model, Calibration) else None
    settings = calibration.config if calibration else pipeline.to_config(config)
    target = target_of(
        backend,
        settings.float_type,
        architecture=architecture,
        chip_maker=chip_maker,
        chip_model=chip_model,
        sdk=sdk,
        subgraphs=subgraphs,
        flags=flags,
    )
    source = calibration._model if calibration else to_computation(model)
    signature = target.signature_for(_leaf_of(source), input_type)
    if calibration is None:
        calibration = _calibration_for(source, data, settings, target)
    else:
        _require_possible(calibration._rounding.plan, settings, target)
    is_int8 = calibration is not None and bool(calibration.ranges or calibration.weight_scales)
    if integer_ports and not (calibration and calibration.ranges):
        raise ValueError("integer_ports needs calibrated activations. Pass data, or leave it out.")
    leaf = _leaf_of(calibration.simulation if calibration else source)
    leaf = attrs.evolve(leaf, type_signature=signature)
    marked = calibration._rounding.marked().leaf if calibration and is_int8 else None
    precision = "int8" if is_int8 else target.backend.precision
    if leaf.format == LITERT_FORMAT:
        precision = litert_models.precision_of(leaf.payload)
    with logging_failure(f"Cannot compile {leaf.name}.", settings.debug_dir):
        built = _built(leaf, marked, target, integer_ports)
        tolerance = max(built.tolerance, _TOLERANCES[precision])
        seen = calibration.histograms if calibration else {}
        is_compared = False
        if check and built.run is not None:
            is_compared = checking.compare(built.run, leaf, seen, tolerance)
    if built.log and settings.debug_dir is not None:
        write_log(built.log, settings.debug_dir)
    write_atomically(output, [built.content])
    if not isinstance(target.backend, IREE):
        signature = for_litert.signature_of(built.content, signature)
    return Artifact(
        path=output,
        size=len(built.content),
        type_signature=signature,
        precision=precision,
        is_compared=is_compared,
        subgraphs=built.subgraphs,
        calibration=calibration,
        source=source._derived(leaf),
        run=built.run,
    )


def _calibration_for(
    source: Computation, data: Any, config: Config, target: Target
) -> Calibration | None:
    """Calibrates a TensorFlow model. Any other format is compiled as it is, and gives None."""
    if (leaf := _leaf_of(source)).format != TENSORFLOW_FORMAT:
        if data is not None or config.transforms:
            tensorflow_leaf(source)  # This raises the error that explains why.
        _require_supported(leaf, target)
        return None
    if data is None:
        config = pipeline.without_default_quantization(config)
    plan = pipeline.plan_for(source, config)
    _require_possible(plan, config, target)  # This fails before any client does work.
    pipeline.warn_if_nothing_to_quantize(plan, data, config, stacklevel=4)
    return pipeline.calibrated(source, plan, data, config)


def _built(leaf: Leaf, marked: Leaf | None, target: Target, integer_ports: bool) -> Build:
    backend = target.backend
    if isinstance(backend, IREE):
        return for_iree.build(leaf, backend, target.architecture, target.flags)
    if marked is None:
        model = backend.translate(leaf, inputs_of(leaf))
    else:
        marked = attrs.evolve(marked, type_signature=leaf.type_signature)
        model = for_litert.int8_model(marked, backend, integer_ports)
    if leaf.format != TENSORFLOW_FORMAT and target.needs_fixed_shapes:
        model = rewriting.with_fixed_shapes(model, inputs_of(leaf))
    chip = target.chip
    built = vendors.build(model, chip) if chip else for_litert.build(model, leaf, backend)
    return for_litert.with_float_ports(built, model) if integer_ports else built


def _require_supported(leaf: Leaf, target: Target) -> None:
    if reason := target.backend.why_not(leaf):
        raise BackendError(f"Cannot compile {leaf.name} for {target.backend.name}: {reason}.")


def _require_possible(plan: QuantizationPlan, config: Config, target: Target) -> None:
    _require_supported(plan.graph.leaf, target)
    if not isinstance(target.backend, IREE):
        for_litert.require_int8(plan, config)
    elif plan.layers:
        raise BackendError(
            "Only litert gives an int8 file. For iree, leave out the data and the quantization, "
            "or compile calibrate(...).simulation, which rounds in floating point."
        )


def _leaf_of(computation: Computation) -> Leaf:
    if not isinstance(leaf := computation.definition, Leaf):
        raise TypeCheckError(
            f"{leaf.name} is a federated computation, which needs a runtime. "
            "Compile one of the leaves that it calls."
        )
    return leaf


def _output(path: FilePath, model: Any) -> Path:
    output = Path(path).expanduser()
    if output.is_dir() or not output.resolve().parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: name a file in a folder that exists.")
    is_file = isinstance(model, str | os.PathLike)
    if is_file and output.resolve() == Path(model).expanduser().resolve():
        raise ValueError(f"{path} is the model itself. Name another file to write.")
    return output
