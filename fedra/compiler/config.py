"""`Config`, which says what the compiler does to a model, and its YAML form, on the driver."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal

import attrs
import numpy as np

from fedra import ranges
from fedra.compiler.quantization.schemes import Quantize, Scheme, none_or, one_of
from fedra.formats.tensorflow.nodes import Node
from fedra.graph import filters
from fedra.graph.filters import Filter
from fedra.language import storage
from fedra.language.arguments import name_of
from fedra.language.computation import Computation, TypedComputation
from fedra.paths import FilePath
from fedra.serialization import documents

FORMAT = "fedra.compiler.config/1"
STAGES = ("cleanup", "activation_calibration", "output_calibration", "constant_folding")

Transform = Quantize | Callable[..., Any]
Row = tuple[Filter, Transform]


def _as_stages(given: str | Iterable[str]) -> tuple[str, ...]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if unknown := [name for name in names if name not in STAGES]:
        raise ValueError(f"There is no stage {unknown[0]!r}. They are {', '.join(STAGES)}.")
    return tuple(stage for stage in STAGES if stage in names)


def _as_rows(given: Mapping[Filter, Transform] | Iterable[Row]) -> tuple[Row, ...]:
    rows = tuple(given.items() if isinstance(given, Mapping) else given)
    for row in rows:
        is_pair = isinstance(row, tuple | list) and len(row) == 2 and isinstance(row[0], Filter)
        transform = row[1] if is_pair else None
        is_function = callable(transform) and not isinstance(transform, type)
        if not (is_function or isinstance(transform, Quantize)):
            raise TypeError(
                "Each of the transforms pairs a filter with a Quantize(...), a tf_computation or "
                f"a function, unlike {row!r:.80}."
            )
    return tuple((filter_, transform) for filter_, transform in rows)


def _as_filter(given: Filter) -> Filter:
    return filters.require_filter(given, "leave_alone")


def _as_folder(given: FilePath | None) -> Path | None:
    if given is not None and not isinstance(given, str | os.PathLike):
        raise TypeError(f"debug_dir must be a path, not {given!r:.80}.")
    return None if given is None else Path(given).expanduser()


@attrs.frozen(kw_only=True)
class Config:
    """The settings for what `calibrate` and `compile` do to a model.

    Args:
        skip: The stages to leave out: any of "cleanup", "activation_calibration",
            "output_calibration" and "constant_folding", which run in that order.
        quantize: The transform for every node that no row of `transforms` matches.
        transforms: Pairs of a filter and a transform, or a mapping. The last match wins. Besides
            `Quantize`, a transform can be a `tf_computation` that takes the place of a node, or a
            function `f(op, *inputs)` of tensors, where `op(*inputs)` runs the node `op.node`.
        leave_alone: Nodes that no stage or transform may change.
        float_type: What the weights that are not quantized are rounded to.
        bins: How many bins a histogram has.
        ignore_empty: Whether a tensor that had no finite value stays in floating point. Otherwise
            that is an error.
        debug_dir: A folder for an HTML report, the programs that workers are sent, and logs.
    """

    skip: tuple[str, ...] = attrs.field(default=(), converter=_as_stages)
    quantize: Quantize | None = attrs.field(default=Quantize(), validator=none_or(Quantize))
    transforms: tuple[Row, ...] = attrs.field(default=(), converter=_as_rows)
    leave_alone: Filter = attrs.field(default=filters.by_name(), converter=_as_filter)
    float_type: Literal["float32", "float16", "bfloat16"] = attrs.field(
        default="float32", validator=one_of("float32", "float16", "bfloat16")
    )
    bins: int = attrs.field(
        default=4096, validator=ranges.Range(2, 2**20, has_most=True, is_whole=True)
    )
    ignore_empty: bool = attrs.field(default=False, validator=one_of(False, True))
    debug_dir: Path | None = attrs.field(default=None, converter=_as_folder)

    @property
    def stages(self) -> tuple[str, ...]:
        """The stages that run, in order."""
        return tuple(stage for stage in STAGES if stage not in self.skip)

    def save(self, path: FilePath) -> None:
        """Writes a YAML file. For a transform that is a Python function, only its name is kept."""
        functions = {
            t for _, t in self.transforms if not isinstance(t, Quantize | TypedComputation)
        }
        if len(set(map(name_of, functions))) < len(functions):
            raise ValueError("Two of the transforms have the same name. Give each its own.")
        rows = [
            {"filter": filters.to_document(filter_), **_transform_document(transform)}
            for filter_, transform in self.transforms
        ]
        quantize = None if self.quantize is None else _transform_document(self.quantize)["quantize"]
        content = attrs.asdict(self, recurse=False) | {
            "quantize": quantize,
            "transforms": rows,
            "leave_alone": filters.to_document(self.leave_alone),
            "bins": int(self.bins),
            "debug_dir": None if self.debug_dir is None else str(self.debug_dir),
        }
        documents.write(path, FORMAT, content)

    @staticmethod
    def load(path: FilePath, *, functions: Iterable[Callable[..., Any]] = ()) -> Config:
        """Reads what `save` wrote. Settings that the file leaves out have their defaults.

        Args:
            path: The file.
            functions: The Python functions that it names. Loading imports nothing.
        """
        named = {name_of(function): function for function in functions}
        return documents.read(path, FORMAT, "configuration", lambda d: _from_document(d, named))


def transform_of(node: Node, config: Config, kind: Callable[[Any], bool]) -> tuple[int, Any]:
    """The index of the last row of `transforms` that applies to a node, and that row's transform.

    Only rows whose transform passes the test `kind` count. If none applies, the index is -1 and the
    transform is the default, or None for a node that must be left alone.
    """
    if config.leave_alone(node):
        return -1, None
    for index, (filter_, transform) in reversed(list(enumerate(config.transforms))):
        if kind(transform) and filter_(node):
            return index, transform
    return -1, config.quantize


def _transform_document(transform: Transform) -> dict[str, Any]:
    if isinstance(transform, Quantize):
        return {"quantize": attrs.asdict(transform, value_serializer=_without_numpy)}
    if isinstance(transform, TypedComputation):
        return {"computation": storage.dumps(transform)}
    return {"function": name_of(transform)}


def _without_numpy(_owner: Any, _field: Any, value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _from_document(document: dict[str, Any], functions: Mapping[str, Transform]) -> Config:
    def rows(given: Any) -> list[Row]:
        if not isinstance(given, list):
            raise ValueError(f"transforms should be a list, not {given!r:.80}.")
        return [_row(row, functions) for row in given]

    return _instance_of(
        Config, document, quantize=_quantize, transforms=rows, leave_alone=filters.from_document
    )


def _row(row: Any, functions: Mapping[str, Transform]) -> Row:
    match row:
        case {"filter": filter_, "quantize": settings} if len(row) == 2:
            return filters.from_document(filter_), _quantize(settings or {})
        case {"filter": filter_, "computation": bytes(stored)} if len(row) == 2:
            if isinstance(computation := storage.loads(stored), Computation):
                return filters.from_document(filter_), computation
        case {"filter": filter_, "function": str(name)} if len(row) == 2:
            if name not in functions:
                raise ValueError(
                    f"it names the Python function {name}. Pass that to Config.load(path, "
                    "functions=[...]), or save a tf_computation with types in its place."
                )
            return filters.from_document(filter_), functions[name]
    raise ValueError(
        "each of the transforms has a filter and one of quantize, computation and function, "
        f"unlike {row!r:.80}."
    )


def _quantize(document: Any) -> Any:
    def scheme(settings: Any) -> Any:
        return _instance_of(Scheme, settings)

    return _instance_of(Quantize, document, activations=scheme, outputs=scheme)


def _instance_of(kind: type, document: Any, **readers: Callable[[Any], Any]) -> Any:
    """Builds an attrs class from a YAML mapping. `readers` convert the values of some keys."""
    known = list(attrs.fields_dict(kind))
    if not isinstance(document, dict):
        raise ValueError(f"expected some of the keys {', '.join(known)}, not {document!r:.80}.")
    if unknown := [key for key in document if key not in known]:
        raise ValueError(f"{unknown[0]!r} is not one of the keys {', '.join(known)}.")
    read = {k: readers[k](v) if k in readers and v is not None else v for k, v in document.items()}
    # YAML reads a key without a value as None. These settings cannot be None, so they get defaults.
    unset = {"skip", "transforms", "leave_alone"} & {key for key in read if read[key] is None}
    return kind(**{key: value for key, value in read.items() if key not in unset})
