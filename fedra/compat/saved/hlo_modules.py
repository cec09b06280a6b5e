"""Turns a TFF computation of JAX code, which is an HLO module, into a StableHLO leaf.

Only the driver does this, when it loads the file.
"""

import jax
from jax.extend import mlir
from jax.interpreters.mlir import dtype_to_ir_type, make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from fedra.compat.saved import messages, operands
from fedra.compat.saved.messages import damaged
from fedra.compat.saved.operands import Inlined, Operand, Struct
from fedra.errors import FormatError
from fedra.formats import stablehlo_modules
from fedra.formats.effects import STABLEHLO_FORMAT
from fedra.ir import requirements
from fedra.ir.leaf import Leaf
from fedra.serialization import tff_pb2 as pb
from fedra.types import FunctionType, StructType, TensorType, Type, containers, dtypes
from fedra.types.relations import tensors_of


def function_of(message: pb.Hlo, signature: FunctionType) -> Inlined:
    """A function that calls the module as a leaf, and puts its tensors in TFF's order."""
    input_positions, inputs = _positions(message.parameter, signature.parameter)
    output_positions, outputs = _positions(message.result, signature.result)
    payload = _converted(messages.unpack(message.module, "xla.HloModuleProto"), inputs, outputs)
    flat = FunctionType(StructType(inputs), StructType(outputs))
    leaf = Leaf("tff_module", flat, STABLEHLO_FORMAT, payload)

    def body(*argument: Operand) -> Operand:
        given = _atoms(argument[0], signature.children[0]) if argument else []
        ordered = tuple(given[input_positions.index(i)] for i in range(len(inputs)))
        results = operands.elements_of(operands.call(leaf, Struct((None,) * len(inputs), ordered)))
        atoms = (results[position] for position in output_positions)
        return containers.nest(signature.result, atoms, lambda s, x: Struct(s.names, tuple(x)))

    return Inlined(leaf.name, signature, body)


def _positions(data: bytes, type_: Type | None) -> tuple[list[int], list[TensorType]]:
    """Each atom's position among the module's tensors, and those tensors' types in that order."""
    positions = [b.tensor.index for b in messages.bindings_of(pb.Hlo.Binding, data, type_)]
    if sorted(positions) != list(range(len(positions))):
        raise damaged("a leaf does not bind each tensor of its module once")
    type_ = type_ or StructType([])
    requirements.tensors(type_, lambda dtype: dtype != dtypes.STRING, "numbers and booleans")
    return positions, [tensors_of(type_)[positions.index(i)] for i in range(len(positions))]


def _atoms(operand: Operand, type_: Type) -> list[Operand]:
    if not isinstance(type_, StructType):
        return [operand]
    pairs = zip(operands.elements_of(operand), type_.children, strict=True)
    return [atom for element, child in pairs for atom in _atoms(element, child)]


def _converted(hlo: bytes, inputs: list[TensorType], outputs: list[TensorType]) -> bytes:
    try:
        with make_ir_context(), ir.Location.unknown():
            module = ir.Module.parse(mlir.hlo_to_stablehlo(hlo))
            main = ir.SymbolTable(module.operation)["main"].attributes["function_type"].value
            if main != ir.FunctionType.get(_ir_types(inputs), _ir_types(outputs)):
                raise damaged(f"the module of a leaf has the type {main}")
            artifact = mlir.serialize_portable_artifact(module, stablehlo.get_current_version())
    except (RuntimeError, KeyError, ir.MLIRError) as error:
        raise FormatError(
            f"JAX {jax.__version__} cannot read the HLO module of a leaf. If the file is not "
            "damaged, make that leaf again with fedra.jax_computation.",
            detail=str(error).partition("\n")[0][:400],
        ) from None
    return stablehlo_modules.without_locations(artifact)


def _ir_types(tensors: list[TensorType]) -> list[ir.Type]:
    return [ir.RankedTensorType.get(t.shape, dtype_to_ir_type(t.dtype)) for t in tensors]
