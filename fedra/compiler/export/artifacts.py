"""Compiles a model ahead of time on the driver, and checks the file before writing it."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from fedra.backends.compiling import inputs_of
from fedra.backends.edge.executorch import ExecuTorch
from fedra.backends.edge.iree import IREE
from fedra.backends.offloading import SubgraphReport
from fedra.backends.protocol import Backend
from fedra.compiler import models
from fedra.compiler.calibration import pipeline
from fedra.compiler.calibration.pipeline import Calibration
from fedra.compiler.config import Config
from fedra.compiler.export import blaming, checking, for_iree, limits
from fedra.compiler.export.builds import Build, Runner
from fedra.compiler.export.targets import Target, target_of
from fedra.compiler.failures import logging_failure, write_log
from fedra.errors import BackendError, TypeCheckError
from fedra.formats.effects import ATEN_FORMAT, LITERT_FORMAT, TENSORFLOW_FORMAT
from fedra.graph.view import tensorflow_leaf
from fedra.ir.leaf import Leaf
from fedra.language.arguments import name_of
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
        subgraphs: How much of the model a chip's plugin or XNNPACK took, in the form of
            `Partitioning.subgraphs`.
        calibration: The result of the compiler's stages, for a TensorFlow graph or a module.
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
    max_batch_size: int | None = None,
    integer_ports: bool = False,
    architecture: str | None = None,
    chip_maker: str | None = None,
    chip_model: str | None = None,
    sdk: FilePath | None = None,
    subgraphs: Iterable[int] = (),
    flags: Iterable[str] = (),
    check: bool = True,
) -> Artifact:
    """Writes a .tflite, .pte or IREE file. If anything fails, `path` is left as it was.

    Args:
        model: A leaf, a file of one, anything that `from_model` takes, a PyTorch module, a program
            that PyTorch exported or its .pt2 file, or a `Calibration`.
        path: The file to write.
        backend: "litert" or "iree", or "executorch" for PyTorch, with any options.
        data: The data to `calibrate` on, for an int8 model. Without it the model stays in float.
        config: The stages and transforms.
        input_type: A narrower type for the parameter. IREE and chips need fixed shapes, and take
            an open first size to be 1. A PyTorch module needs this or `data`.
        max_batch_size: For ExecuTorch, the most rows that an open first size may be, since the file
            reserves memory for them. The default is 128.
        integer_ports: For LiteRT, whether an int8 model takes and gives int8 in place of float32.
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
    if isinstance(model, Calibration):
        settings, name = model.config, model._rounding.plan.graph.name
        is_module = _leaf_of(model.simulation).format == ATEN_FORMAT
    else:
        settings, model = pipeline.to_config(config), models.read(model)
        name, is_module = name_of(model), not isinstance(model, Computation)
    target = target_of(
        backend,
        settings.float_type,
        is_module=is_module,
        integer_ports=integer_ports,
        max_batch_size=max_batch_size,
        architecture=architecture,
        chip_maker=chip_maker,
        chip_model=chip_model,
        sdk=sdk,
        subgraphs=subgraphs,
        flags=flags,
    )
    with logging_failure(f"Cannot compile {name}.", settings.debug_dir, of_any_kind=False):
        calibration = _calibration_for(model, data, settings, target, input_type)
        source = calibration.simulation if calibration else model
    leaf = _leaf_of(source)
    leaf = attrs.evolve(leaf, type_signature=target.signature_for(leaf, input_type))
    precision = _precision_of(leaf, calibration, target)
    with logging_failure(f"Cannot compile {name}.", settings.debug_dir):
        built = _built(calibration, source._derived(leaf), target)
        tolerance = max(built.tolerance, _TOLERANCES[precision])
        seen = calibration._input_histograms if calibration else [None] * len(inputs_of(leaf))
        is_compared = False
        if check and built.run is not None:
            is_compared = checking.compare(built.run, leaf, seen, tolerance)
    if built.log and settings.debug_dir is not None:
        write_log(built.log, settings.debug_dir)
    write_atomically(output, [built.content])
    return Artifact(
        path=output,
        size=len(built.content),
        type_signature=built.signature or leaf.type_signature,
        precision=precision,
        is_compared=is_compared,
        subgraphs=built.subgraphs,
        calibration=calibration,
        source=source._derived(leaf),
        run=built.run,
    )


def _calibration_for(
    model: Any, data: Any, config: Config, target: Target, input_type: Any
) -> Calibration | None:
    """Calibrates a TensorFlow graph or a module. Any other format is compiled as it is."""
    calibration = model if isinstance(model, Calibration) else None
    if calibration:
        limits.require_possible(calibration._rounding.plan, config, target)
    elif isinstance(model, Computation) and _leaf_of(model).format != TENSORFLOW_FORMAT:
        if data is not None or config.transforms:
            tensorflow_leaf(model)  # This raises the error that explains why.
        limits.require_supported(_leaf_of(model), {}, target)
    else:
        if data is None:
            config = pipeline.without_default_quantization(config)
        plan = pipeline.plan_for(models.graph_of(model, data, input_type), config)
        # These fail before any client does work.
        target.parameter_for(plan.graph.parameter, input_type)
        limits.require_possible(plan, config, target)
        pipeline.warn_if_nothing_to_quantize(plan, data, config, stacklevel=4)
        calibration = pipeline.calibrated(plan, data, config)
    if not target.integer_ports:
        return calibration
    if not (calibration and calibration.ranges):
        raise ValueError("integer_ports needs calibrated activations. Pass data, or leave it out.")
    return calibration._with_integer_ports()


def _precision_of(leaf: Leaf, calibration: Calibration | None, target: Target) -> str:
    if leaf.format == LITERT_FORMAT:
        from fedra.formats import litert_models

        return litert_models.precision_of(leaf.payload)
    if calibration and calibration._is_quantized:
        return "int8"
    return getattr(target.backend, "precision", "float32")


def _built(calibration: Calibration | None, source: Computation, target: Target) -> Build:
    backend, leaf = target.backend, _leaf_of(source)
    if isinstance(backend, ExecuTorch):
        from fedra.compiler.torch.exporting import quietly

        with quietly():  # torchao reports each kernel for GPUs that it cannot load.
            from fedra.compiler.export import for_executorch
        assert calibration is not None
        return for_executorch.build(calibration, leaf, backend, target.max_batch_size)
    graph = calibration._rounding.plan.graph if calibration else None
    if isinstance(backend, IREE):
        build = functools.partial(
            for_iree.build, backend=backend, architecture=target.architecture, flags=target.flags
        )
        with blaming.converting("IREE", graph, leaf, build):
            return build(leaf)
    from fedra.compiler.export import for_litert

    argument = next(iter(source._typed().arguments.names), None)
    with blaming.converting("LiteRT", graph, leaf, functools.partial(for_litert.in_float, backend)):
        return for_litert.build(calibration, leaf, target, argument)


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
