"""Adapts a PyTorch module to `Model`, on the driver. The module itself is never changed."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fedra.aggregators.tensors import flatten
from fedra.errors import TypeCheckError
from fedra.language.front_ends import TORCH
from fedra.language.torch_leaves import from_numpy
from fedra.learning.model import Model, Objective, Weights, map_weights, precision_of
from fedra.learning.torch.losses import BatchLoss
from fedra.learning.torch.objective import TorchObjective
from fedra.types import Type, torch_tensors
from fedra.types.inference import infer_type
from fedra.types.relations import tensors_of


class TorchModel(Model):
    """A model made by `from_torch`. A weight that is tied to another has only its first name."""

    framework = TORCH

    def __init__(self, module: Any, batch_loss: BatchLoss) -> None:
        super().__init__()
        require_plain(module)
        self.module, self._batch_loss = module, batch_loss
        parameters = dict(module.named_parameters())
        trainable = tuple(name for name, weight in parameters.items() if weight.requires_grad)
        frozen = [name for name, weight in parameters.items() if not weight.requires_grad]
        self._names = Weights(trainable, (*frozen, *dict(module.named_buffers())))

    @property
    def names(self) -> Weights:
        return self._names

    @property
    def tensors(self) -> Weights:
        """The module's own parameters and buffers."""
        by_name = dict(self.module.named_parameters()) | dict(self.module.named_buffers())
        return map_weights(by_name.__getitem__, self.names)

    @property
    def precision(self) -> np.dtype:
        return precision_of([torch_tensors.dtype_of(x) for x in self.module.parameters()])

    def initial_weights(self) -> Weights:
        return map_weights(lambda x: np.array(torch_tensors.to_numpy(x)), self.tensors)

    @property
    def weights_type(self) -> Type:
        return infer_type(self.tensors)

    def export(self, weights: Weights) -> Mapping[str, Any]:
        pairs = zip(flatten(self.tensors), flatten(weights), strict=True)
        values = {id(tensor): from_numpy(np.asarray(weight)) for tensor, weight in pairs}
        own = self.module.state_dict(keep_vars=True)
        exported: Any = collections.OrderedDict((k, values.get(id(x), x)) for k, x in own.items())
        exported._metadata = own._metadata
        return exported

    def adopt(self, exported: Any) -> Weights:
        own = self.module.state_dict(keep_vars=True)
        if not isinstance(exported, Mapping) or exported.keys() != own.keys():
            raise TypeCheckError(
                "The weights must have the keys of module.state_dict(), as process.weights(state) "
                "gives them."
            )
        values = {id(tensor): exported[name] for name, tensor in own.items()}
        return map_weights(lambda x: torch_tensors.to_numpy(values.get(id(x), x)), self.tensors)

    def _build_objective(self, batch: Type) -> Objective:
        if any(type_.dtype.kind == "U" for type_ in tensors_of(batch)):
            raise TypeCheckError(
                f"PyTorch has no tensors of text, but the batches are {batch}. Leave that column "
                "out with .select(...), or turn it into numbers."
            )
        return TorchObjective(self.module, self.names, self.tensors, self._batch_loss, batch)


def require_plain(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, but got {module!r:.80}.")
    if any(
        isinstance(inner, torch.jit.ScriptModule) or hasattr(inner, "_orig_mod")
        for inner in module.modules()
    ):
        raise TypeCheckError(
            "The module is scripted or compiled, so Fedra cannot see its ops. Pass the plain one."
        )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor):
            raise TypeCheckError(f"{name} has no shape yet. Call the module on a batch first.")
        if tensor.is_meta:
            raise TypeCheckError(f"{name} is on the meta device, so it has no values. Load them.")
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_complex():
            raise TypeCheckError(
                f"{name} is sparse, quantized or complex. Use a plain real tensor."
            )
