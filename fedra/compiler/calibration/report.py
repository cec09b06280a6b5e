"""Writes a calibration's report on the driver, as a self-contained HTML file without scripts."""

import math
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from fedra.compiler.calibration.histograms import Histogram
from fedra.compiler.config import Config
from fedra.compiler.quantization.layers import Layer
from fedra.compiler.quantization.schemes import Grid
from fedra.serialization.writing import write_atomically

_BARS = 256
_HEIGHT = 64


def write(
    path: Path,
    model_name: str,
    config: Config,
    layers: Sequence[Layer],
    errors: Mapping[str, float],
    sections: Mapping[str, tuple[Mapping[str, Histogram], Mapping[str, Grid]]],
) -> None:
    """Writes the report. `sections` maps each title to its histograms and grids, by tensor."""
    import jinja2

    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(
        source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    page = template.render(
        name=model_name,
        config=config,
        layers=[_layer(each, errors) for each in layers],
        sections={
            title: [_chart(name, each, grids.get(name)) for name, each in found.items()]
            for title, (found, grids) in sections.items()
            if found
        },
        width=_BARS,
        height=_HEIGHT,
    )
    write_atomically(path, [page.encode()])


def _layer(layer: Layer, errors: Mapping[str, float]) -> dict[str, Any]:
    quantize, error = layer.quantize, errors.get(layer.node.name)
    weights = f"{quantize.weight_bits} bits, by {quantize.weight_scales}"
    return {
        "node": layer.node,
        "output": layer.output,
        "weights": weights if layer.has_quantized_weights else "",
        "error": "not measured" if error is None else f"{error:.2%}",
        "ratio": f"{-20 * math.log10(error):.1f} dB" if error and math.isfinite(error) else "",
    }


def _chart(name: str, histogram: Histogram, grid: Grid | None) -> dict[str, Any]:
    """The outline of the counts on a logarithmic scale, and where the range lies in that."""
    if grid is None:
        return {"name": name, "grid": None}
    counts, edges = histogram.counts, histogram.edges
    starts = np.unique(np.linspace(0, len(counts), _BARS, endpoint=False).astype(int))
    heights = np.log1p(np.add.reduceat(counts, starts))
    tops = _HEIGHT * (1 - heights / heights.max())
    rights = np.append(starts[1:], len(counts)) * _BARS / len(counts)
    steps = "".join(f"V{top:.1f}H{right:.1f}" for top, right in zip(tops, rights, strict=True))
    low, high = np.interp([grid.low, grid.high], edges[[0, -1]], [0, _BARS])
    is_clipped = (edges[1:] < grid.low - grid.scale / 2) | (edges[:-1] > grid.high + grid.scale / 2)
    return {
        "name": name,
        "grid": grid,
        "histogram": histogram,
        "total": int(counts.sum()),
        "clipped": counts[is_clipped].sum() / counts.sum(),
        "outline": f"M0 {_HEIGHT}{steps}V{_HEIGHT}Z",
        "left": round(float(low), 1),
        "span": round(float(high - low), 1),
    }
