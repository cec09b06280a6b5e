"""Runs the compiler's stages on a model, on the driver. The data can stay with the clients."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from fedra.attributes import cached_property
from fedra.compiler.calibration import comparison, feeding, histograms, ranges, report
from fedra.compiler.calibration.histograms import Histogram
from fedra.compiler.config import Config
from fedra.compiler.models import to_computation
from fedra.compiler.quantization.layers import QuantizationPlan
from fedra.compiler.quantization.rounding import Rounding, rounded_weights
from fedra.compiler.quantization.schemes import Grid, Quantize, Scheme
from fedra.compiler.transforms import cleanup, constants, products, replacing
from fedra.errors import DataError
from fedra.graph import pruning, spelling
from fedra.graph.structure import OpGraph
from fedra.graph.view import tensorflow_leaf
from fedra.language import storage
from fedra.language.computation import Computation
from fedra.types import FunctionType, StructType


@attrs.frozen(slots=False, eq=False, repr=False)
class Calibration:
    """A model that has been through the compiler's stages, which `compile` accepts.

    Tensors are named as in `fd.graph`.

    Attributes:
        config: The configuration that it was made with.
        histograms: A histogram of each activation in the float model. Each has `counts`, `edges`,
            `minimum` and `maximum`.
        output_histograms: A histogram of what each matrix product or convolution accumulates
            from quantized inputs and weights.
    """

    _model: Computation
    _rounding: Rounding
    config: Config
    histograms: Mapping[str, Histogram]
    output_histograms: Mapping[str, Histogram]

    @property
    def ranges(self) -> Mapping[str, Grid]:
        """Each activation's `low`, `high`, `scale` and `zero_point`."""
        return dict(self._rounding.activations)

    @property
    def output_ranges(self) -> Mapping[str, Grid]:
        """The same for what each product accumulates, if its transform has `outputs`."""
        return dict(self._rounding.outputs)

    @property
    def weight_scales(self) -> Mapping[str, np.ndarray]:
        """The scales of each node's quantized weights: one in all, or one per channel or tile."""
        weights = self._rounding.weights
        return {each.node.name: each.scales for each in weights if each.scales is not None}

    @cached_property
    def simulation(self) -> Computation:
        """A computation of the model's own type that rounds as the device would."""
        graph = self._rounding.simulated()[0]
        if "constant_folding" in self.config.stages:
            graph = constants.folded(graph, self.config.leave_alone)
        return self._model._derived(graph.leaf)

    def errors(self, data: Any) -> dict[str, float]:
        """The root mean square of the error in each layer's output, over that of the output.

        It includes the error that earlier layers pass on. It is measured on the current runtime.
        """
        plan = self._rounding.plan
        if not (outputs := {layer.node.name: layer.output for layer in plan.layers}):
            return {}
        graph, latest = self._rounding.simulated()
        program = comparison.errors_of(
            _probe(self._model, plan.graph, list(outputs.values())),
            _probe(self._model, graph, [latest.get(tensor, tensor) for tensor in outputs.values()]),
        )
        errors = _run(program, "errors", feeding.in_batches(data, self._model), self.config)
        return dict(zip(outputs, errors.tolist(), strict=True))

    def __repr__(self) -> str:
        counts = f"{len(self._rounding.plan.layers)} layers, {len(self.ranges)} activation ranges"
        return f"<calibration of {self._model.__name__}: {counts}>"


def calibrate(model: Any, data: Any = None, config: Config | None = None) -> Calibration:
    """Runs the stages of a configuration. Histograms are gathered on the current runtime.

    Args:
        model: A `tf_computation`, or a Keras model or SavedModel as `from_model` takes it.
        data: `ClientData` or held data whose rows are the model's inputs. It is not needed if
            no stage calibrates anything.
        config: By default, int8 with min-max ranges and a weight scale for each channel.
    """
    config, computation = to_config(config), to_computation(model)
    plan = plan_for(computation, config)
    warn_if_nothing_to_quantize(plan, data, config, stacklevel=3)
    return calibrated(computation, plan, data, config)


def warn_if_nothing_to_quantize(
    plan: QuantizationPlan, data: Any, config: Config, stacklevel: int
) -> None:
    if data is not None and config.quantize and not plan.layers:
        warnings.warn(
            f"{plan.graph.leaf.name} has nothing to quantize: no float32 matrix product or "
            "convolution that is outside loops and not left alone.",
            stacklevel=stacklevel,
        )


def to_config(config: Config | None) -> Config:
    if config is not None and not isinstance(config, Config):
        raise TypeError(f"config must be a Config, not {config!r:.80}. Config.load reads a file.")
    return config or Config()


def without_default_quantization(config: Config) -> Config:
    """The configuration to use without data. Quantization that was asked for is kept."""
    is_default = config.quantize == Quantize() and "activation_calibration" in config.stages
    return attrs.evolve(config, quantize=None) if is_default else config


def plan_for(model: Computation, config: Config) -> QuantizationPlan:
    """Does the work that needs no data: users' transforms, cleanup and finding the layers."""
    original = OpGraph(tensorflow_leaf(model))
    graph = replacing.transformed(original, config)
    for filter_ in (config.leave_alone, *(filter_ for filter_, _ in config.transforms)):
        spelling.check(filter_, original, graph)
    if "cleanup" in config.stages:
        graph = cleanup.cleaned(graph, config.leave_alone)
    return QuantizationPlan(graph, config)


def calibrated(
    model: Computation, plan: QuantizationPlan, data: Any, config: Config
) -> Calibration:
    """Runs the stages that need data, and writes the report if there is a `debug_dir`."""

    def measured(
        stage: str, graph: OpGraph, schemes: Mapping[str, Scheme]
    ) -> tuple[dict[str, Histogram], dict[str, Grid]]:
        if data is None:
            raise DataError(
                f"The stage {stage} needs data. Pass some, skip that stage, or set quantize=None."
            )
        program = histograms.histograms_of(_probe(model, graph, list(schemes)), config.bins)
        result = _run(program, stage, feeding.in_batches(data, model), config)
        found = dict(zip(schemes, histograms.read(result), strict=True))
        return found, _grids(found, schemes, config.ignore_empty)

    rounding = Rounding(plan, rounded_weights(plan, config.float_type))
    seen: dict[str, Histogram] = {}
    accumulated: dict[str, Histogram] = {}
    if schemes := {tensor: each.scheme for tensor, each in plan.activations.items()}:
        seen, grids = measured("activation_calibration", plan.graph, schemes)
        rounding = attrs.evolve(rounding, activations=grids)
    if schemes := output_schemes(plan, config):
        accumulated, grids = measured("output_calibration", rounding.simulated()[0], schemes)
        rounding = attrs.evolve(rounding, outputs=grids)
    calibration = Calibration(model, rounding, config, seen, accumulated)
    if config.debug_dir is not None:
        errors = {} if data is None else calibration.errors(data)
        config.debug_dir.mkdir(parents=True, exist_ok=True)
        sections = {
            "Activations": (seen, rounding.activations),
            "Accumulated outputs": (accumulated, rounding.outputs),
        }
        path = config.debug_dir / "report.html"
        report.write(path, model.__name__, config, plan.layers, errors, sections)
    return calibration


def output_schemes(plan: QuantizationPlan, config: Config) -> dict[str, Scheme]:
    """The scheme for what each product accumulates, where the configuration asks for one."""
    if "output_calibration" not in config.stages:
        return {}
    return {
        layer.node.outputs[0]: layer.quantize.outputs
        for layer in plan.layers
        if layer.quantize.outputs and products.factors_of(layer.node)
    }


def _grids(
    found: Mapping[str, Histogram], schemes: Mapping[str, Scheme], ignore_empty: bool
) -> dict[str, Grid]:
    empty = [tensor for tensor, histogram in found.items() if not histogram.counts.any()]
    if empty and not ignore_empty:
        raise DataError(
            f"The histogram of {empty[0]} is empty: the data gave it no finite value. Check that "
            "the clients have rows, or set ignore_empty=True to leave it in floating point."
        )
    return {t: ranges.grid_for(found[t], schemes[t]) for t in found if t not in empty}


def _probe(model: Computation, graph: OpGraph, tensors: Sequence[str]) -> Computation:
    """A computation that takes the model's input and returns these tensors of the graph."""
    result = StructType(list(map(graph.type_of, tensors)))
    signature = FunctionType(model.type_signature.parameter, result)
    return model._derived(pruning.cut(graph, graph.inputs, tensors, signature=signature), (None,))


def _run(program: Computation, name: str, data: Any, config: Config) -> Any:
    # The program is saved before it runs, so that a site that refuses it can approve the file.
    if config.debug_dir is not None:
        config.debug_dir.mkdir(parents=True, exist_ok=True)
        storage.save(program, config.debug_dir / f"{name}.fedra")
    return program(data)
