"""Runs the compiler's stages on a model, on the driver. The data can stay with the clients."""

import warnings
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from fedra.attributes import cached_property
from fedra.compiler.calibration import comparison, feeding, histograms, ranges, report
from fedra.compiler.calibration.histograms import Histogram
from fedra.compiler.config import Config
from fedra.compiler.failures import logging_failure
from fedra.compiler.graphs import ModelGraph
from fedra.compiler.models import graph_of, read
from fedra.compiler.quantization import ports
from fedra.compiler.quantization.layers import QuantizationPlan
from fedra.compiler.quantization.rounding import Rounding, rounded_weights
from fedra.compiler.quantization.schemes import Grid, Quantize, Scheme
from fedra.errors import DataError
from fedra.language import storage
from fedra.language.arguments import name_of
from fedra.language.computation import Computation


@attrs.frozen(slots=False, eq=False, repr=False)
class Calibration:
    """A model that has been through the compiler's stages, which `compile` accepts.

    Tensors are named as in `fd.graph`, or for PyTorch as in "layer1.0.conv1/conv2d:0".

    Attributes:
        config: The configuration that it was made with.
        histograms: A histogram of each activation in the float model. Each has `counts`, `edges`,
            `minimum` and `maximum`.
        output_histograms: A histogram of what each matrix product or convolution accumulates
            from quantized inputs and weights.
    """

    _rounding: Rounding
    config: Config
    histograms: Mapping[str, Histogram]
    output_histograms: Mapping[str, Histogram]
    _port_histograms: Mapping[str, Histogram]

    @property
    def ranges(self) -> Mapping[str, Grid]:
        """Each activation's `low`, `high`, `scale` and `zero_point`."""
        return {**self._rounding.activations, **self._rounding.ports}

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
        return self._simulated_graph.computation()

    def errors(self, data: Any) -> dict[str, float]:
        """The root mean square of the error in each layer's output, over that of the output.

        It includes the error that earlier layers pass on. It is measured on the current runtime.
        """
        plan = self._rounding.plan
        if not (outputs := {layer.node.name: layer.output for layer in plan.layers}):
            return {}
        tensors = list(outputs.values())
        program = comparison.errors_of(plan.graph, tensors, *self._rounding.simulated())
        errors = _run(program, "errors", feeding.in_batches(data, plan.graph), self.config)
        return dict(zip(outputs, errors.tolist(), strict=True))

    def __repr__(self) -> str:
        counts = f"{len(self._rounding.plan.layers)} layers, {len(self.ranges)} activation ranges"
        return f"<calibration of {self._rounding.plan.graph.name}: {counts}>"

    @property
    def _is_quantized(self) -> bool:
        return bool(self.ranges or self.weight_scales)

    @property
    def _input_histograms(self) -> list[Histogram | None]:
        return list(map(self._port_histograms.get, self._rounding.plan.graph.inputs))

    @cached_property
    def _simulated_graph(self) -> ModelGraph:
        graph = self._rounding.simulated()[0]
        is_folded = "constant_folding" in self.config.stages
        return graph.folded(self.config.leave_alone) if is_folded else graph

    def _with_integer_ports(self) -> "Calibration":
        scheme = self.config.quantize.activations if self.config.quantize else None
        if scheme is None or scheme.bits != 8:
            scheme = Scheme()
        rounding = ports.with_integer_ports(self._rounding, self._port_histograms, scheme)
        return attrs.evolve(self, rounding=rounding)


def calibrate(
    model: Any, data: Any = None, config: Config | None = None, *, input_type: Any = None
) -> Calibration:
    """Runs the stages of a configuration. Histograms are gathered on the current runtime.

    Args:
        model: A `tf_computation`, a Keras model or SavedModel as `from_model` takes it, or a
            PyTorch module or exported program.
        data: `ClientData` or held data whose rows are the model's inputs. It is not needed if
            no stage calibrates anything.
        config: By default, int8 with min-max ranges and a weight scale for each channel.
        input_type: The type of a PyTorch module's input, if it is not that of the data's batches.
    """
    config = to_config(config)
    model = read(model)
    if input_type is not None and isinstance(model, Computation):
        raise ValueError(f"{model.__name__} has a type already. Give input_type to compile.")
    with logging_failure(
        f"Cannot calibrate {name_of(model)}.", config.debug_dir, of_any_kind=False
    ):
        plan = plan_for(graph_of(model, data, input_type), config)
        warn_if_nothing_to_quantize(plan, data, config, stacklevel=3)
        return calibrated(plan, data, config)


def warn_if_nothing_to_quantize(
    plan: QuantizationPlan, data: Any, config: Config, stacklevel: int
) -> None:
    if data is not None and config.quantize and not plan.layers:
        warnings.warn(
            f"{plan.graph.name} has nothing to quantize: no float32 matrix product or "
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


def plan_for(graph: ModelGraph, config: Config) -> QuantizationPlan:
    """Does the work that needs no data: users' transforms, cleanup and finding the layers."""
    return QuantizationPlan(graph.prepared(config), config)


def calibrated(plan: QuantizationPlan, data: Any, config: Config) -> Calibration:
    """Runs the stages that need data, and writes the report if there is a `debug_dir`."""

    def measured(stage: str, graph: ModelGraph, tensors: list[str]) -> dict[str, Histogram]:
        if data is None:
            raise DataError(
                f"The stage {stage} needs data. Pass some, skip that stage, or set quantize=None."
            )
        program = histograms.histograms_of(graph, tensors, config.bins)
        result = _run(program, stage, feeding.in_batches(data, graph), config)
        return dict(zip(tensors, histograms.read(result), strict=True))

    rounding = Rounding(plan, rounded_weights(plan, config.float_type))
    seen: dict[str, Histogram] = {}
    at_ports: dict[str, Histogram] = {}
    accumulated: dict[str, Histogram] = {}
    if schemes := {tensor: each.scheme for tensor, each in plan.activations.items()}:
        found = measured("activation_calibration", plan.graph, list({**schemes, **plan.ports}))
        seen, at_ports = ({t: found[t] for t in tensors} for tensors in (schemes, plan.ports))
        rounding = attrs.evolve(rounding, activations=_grids(seen, schemes, config.ignore_empty))
    if schemes := output_schemes(plan, config):
        accumulated = measured("output_calibration", rounding.simulated()[0], list(schemes))
        rounding = attrs.evolve(rounding, outputs=_grids(accumulated, schemes, config.ignore_empty))
    calibration = Calibration(rounding, config, seen, accumulated, at_ports)
    if config.debug_dir is not None:
        errors = {} if data is None else calibration.errors(data)
        config.debug_dir.mkdir(parents=True, exist_ok=True)
        sections = {
            "Activations": (seen, rounding.activations),
            "Accumulated outputs": (accumulated, rounding.outputs),
        }
        path = config.debug_dir / "report.html"
        report.write(path, plan.graph.name, config, plan.layers, errors, sections)
    return calibration


def output_schemes(plan: QuantizationPlan, config: Config) -> dict[str, Scheme]:
    """The scheme for what each product accumulates, where the configuration asks for one."""
    if "output_calibration" not in config.stages:
        return {}
    return {
        layer.node.outputs[0]: layer.quantize.outputs
        for layer in plan.layers
        if layer.quantize.outputs and plan.graph.factors_of(layer.node)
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


def _run(program: Computation, name: str, data: Any, config: Config) -> Any:
    # The program is saved before it runs, so that a site that refuses it can approve the file.
    if config.debug_dir is not None:
        config.debug_dir.mkdir(parents=True, exist_ok=True)
        storage.save(program, config.debug_dir / f"{name}.fedra")
    return program(data)
