"""Checks the user's choices of what to compile for against each other, on the driver."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from fedra import ranges
from fedra.backends import registry
from fedra.backends.edge.executorch import ExecuTorch
from fedra.backends.edge.iree import IREE
from fedra.backends.edge.litert import LiteRT
from fedra.compiler.export.chips import Chip
from fedra.compiler.export.for_iree import ARCHITECTURES
from fedra.errors import BackendError, TypeCheckError
from fedra.formats.effects import LITERT_FORMAT
from fedra.ir.leaf import Leaf
from fedra.paths import FilePath
from fedra.types import FunctionType, TensorType, Type, to_type
from fedra.types.relations import map_tensors, require_assignable, tensors_of


@attrs.frozen
class Target:
    """A backend to compile for, with the architecture or chip and the flags that go with it."""

    backend: LiteRT | IREE | ExecuTorch
    architecture: str
    chip: Chip | None
    flags: tuple[str, ...]
    integer_ports: bool
    max_batch_size: int | None

    @property
    def needs_fixed_shapes(self) -> bool:
        return isinstance(self.backend, IREE) or self.chip is not None

    def signature_for(self, leaf: Leaf, input_type: Any) -> FunctionType:
        """The leaf's type, with its parameter narrowed to `input_type` and as the target needs."""
        if input_type is not None and leaf.format == LITERT_FORMAT and self.chip is None:
            raise ValueError(
                "A .tflite file gets an input_type only when it is compiled for a chip."
            )
        parameter = self.parameter_for(leaf.type_signature.parameter, input_type)
        return FunctionType(parameter, leaf.type_signature.result)

    def parameter_for(self, parameter: Type | None, input_type: Any) -> Type | None:
        if input_type is not None:
            parameter = _narrowed(parameter, to_type(input_type))
        if parameter is not None and self.needs_fixed_shapes:
            parameter = map_tensors(_with_one_row, parameter)
        tensors = tensors_of(parameter) if parameter else ()
        if self.max_batch_size and all(tensor.static_shape is not None for tensor in tensors):
            raise ValueError(
                f"max_batch_size does not apply to {parameter}, whose sizes are fixed."
            )
        for tensor in tensors:
            if tensor.shape is None or (self.needs_fixed_shapes and tensor.static_shape is None):
                raise TypeCheckError(
                    f"This target needs to know more about the shape of {tensor}. "
                    "Give an input_type with sizes, such as float32[1,28,28]."
                )
        return parameter


def target_of(
    spec: Any,
    float_type: str,
    *,
    is_module: bool,
    integer_ports: bool,
    max_batch_size: int | None,
    architecture: str | None,
    chip_maker: str | None,
    chip_model: str | None,
    sdk: FilePath | None,
    subgraphs: Iterable[int],
    flags: Iterable[str],
) -> Target:
    backend = registry.to_backend(spec)
    is_executorch = backend.name == ExecuTorch.name
    if is_module != is_executorch and (is_executorch or backend.name in (LiteRT.name, IREE.name)):
        raise BackendError(
            f"{backend.name} cannot take this kind of model. A PyTorch module needs "
            "backend='executorch', and any other model needs litert or iree."
        )
    if isinstance(backend, registry.Missing):
        raise BackendError(f"Cannot compile for {backend.name}: {backend.reason}")
    if not isinstance(backend, LiteRT | IREE | ExecuTorch):
        raise BackendError(
            f"{backend.name} has no file to compile to. Use litert or iree, or executorch for a "
            "PyTorch module."
        )
    if is_executorch:
        _refuse_for_executorch(
            float_type=float_type != "float32",
            integer_ports=integer_ports,
            architecture=architecture,
            chip_maker=chip_maker,
            chip_model=chip_model,
        )
    elif max_batch_size is not None:
        raise ValueError("max_batch_size is for executorch. Leave it out, or give an input_type.")
    if max_batch_size is not None:
        ranges.Range(2, 2**20, has_most=True, is_whole=True).check("max_batch_size", max_batch_size)
    if float_type != "float32" and not isinstance(backend, ExecuTorch):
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
    return Target(backend, architecture or "host", chip, flags, integer_ports, max_batch_size)


def _refuse_for_executorch(**settings: object) -> None:
    if given := [name for name, value in settings.items() if value]:
        raise ValueError(
            f"{given[0]} does not apply to executorch, whose file takes and gives float32, and "
            "suits any processor. Leave it out."
        )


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
