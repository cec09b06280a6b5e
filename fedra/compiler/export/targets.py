"""Checks the user's choices of what to compile for against each other, on the driver."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from fedra.backends import registry
from fedra.backends.edge.iree import IREE
from fedra.backends.edge.litert import LiteRT
from fedra.compiler.export.for_iree import ARCHITECTURES
from fedra.compiler.export.vendors import Chip
from fedra.errors import BackendError, TypeCheckError
from fedra.formats.effects import LITERT_FORMAT
from fedra.ir.leaf import Leaf
from fedra.paths import FilePath
from fedra.types import FunctionType, TensorType, Type, to_type
from fedra.types.relations import map_tensors, require_assignable, tensors_of


@attrs.frozen
class Target:
    """A backend to compile for, with the architecture or chip and the flags that go with it."""

    backend: LiteRT | IREE
    architecture: str
    chip: Chip | None
    flags: tuple[str, ...]

    @property
    def needs_fixed_shapes(self) -> bool:
        return isinstance(self.backend, IREE) or self.chip is not None

    def signature_for(self, leaf: Leaf, input_type: Any) -> FunctionType:
        """The leaf's type, with its parameter narrowed to `input_type` and as the target needs."""
        parameter, result = leaf.type_signature.parameter, leaf.type_signature.result
        if input_type is not None and leaf.format == LITERT_FORMAT and self.chip is None:
            raise ValueError(
                "A .tflite file gets an input_type only when it is compiled for a chip."
            )
        if input_type is not None:
            parameter = _narrowed(parameter, to_type(input_type))
        if parameter is not None and self.needs_fixed_shapes:
            parameter = map_tensors(_with_one_row, parameter)
        for tensor in tensors_of(parameter) if parameter else ():
            if tensor.shape is None or (self.needs_fixed_shapes and tensor.static_shape is None):
                raise TypeCheckError(
                    f"This target needs to know more about the shape of {tensor}. "
                    "Give an input_type with sizes, such as float32[1,28,28]."
                )
        return FunctionType(parameter, result)


def target_of(
    spec: Any,
    float_type: str,
    *,
    architecture: str | None,
    chip_maker: str | None,
    chip_model: str | None,
    sdk: FilePath | None,
    subgraphs: Iterable[int],
    flags: Iterable[str],
) -> Target:
    backend = registry.to_backend(spec)
    if isinstance(backend, registry.Missing):
        raise BackendError(f"Cannot compile for {backend.name}: {backend.reason}")
    if not isinstance(backend, LiteRT | IREE):
        raise BackendError(f"{backend.name} has no file to compile to. Use litert or iree.")
    if float_type != "float32":
        backend = attrs.evolve(backend, precision=float_type)
    is_iree = isinstance(backend, IREE)
    flags = (flags,) if isinstance(flags, str) else tuple(flags)
    subgraphs = tuple(subgraphs)
    has_chip = chip_maker is not None or chip_model is not None
    if architecture not in (None, *ARCHITECTURES):
        known = ", ".join(ARCHITECTURES)
        raise ValueError(f"architecture must be one of {known}, not {architecture!r}.")
    if architecture and not is_iree:
        raise ValueError("A .tflite file suits any architecture. That choice is for iree.")
    if has_chip and is_iree:
        raise ValueError("Chips are compiled for through litert. For iree, give an architecture.")
    if has_chip and not (chip_maker and chip_model):
        raise ValueError("Give both the chip's maker and its model, such as intel and LNL.")
    if not has_chip and (sdk is not None or subgraphs):
        raise ValueError("An SDK and subgraphs are for a chip. Give its maker and its model.")
    if flags and not (has_chip or is_iree):
        raise ValueError("Flags are for iree, or for a chip's compiler.")
    if not all(isinstance(flag, str) and flag.startswith("--") for flag in flags):
        raise ValueError("Write each flag by itself, as --name=value.")
    chip = None
    if has_chip:
        folder = None if sdk is None else Path(sdk).expanduser().absolute()
        chip = Chip(str(chip_maker).lower(), str(chip_model), folder, subgraphs, flags)
    return Target(backend, architecture or "host", chip, flags)


def _narrowed(parameter: Type | None, given: Type) -> Type:
    if parameter is None:
        raise TypeCheckError("The model takes nothing. Leave out input_type.")
    require_assignable(parameter, given, "input_type")
    remaining = iter(tensors_of(given))
    return map_tensors(lambda _: next(remaining), parameter)


def _with_one_row(tensor: TensorType) -> TensorType:
    if tensor.shape and tensor.shape[0] is None:
        return TensorType(tensor.dtype, (1, *tensor.shape[1:]))
    return tensor
