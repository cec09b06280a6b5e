"""Captures the step of a `torch.optim.Optimizer` as a leaf, on the driver.

Such an optimizer makes its state during its first step, which may therefore differ from the later
ones. Here the state starts as zeros. If the later step is then wrong for the first, the leaf works
out both and chooses.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fedra.errors import TypeCheckError
from fedra.language.decorators import array_computation
from fedra.language.front_ends import TORCH
from fedra.learning.optimizers import FrameworkOptimizer, Tensors
from fedra.learning.torch.model import TorchModel
from fedra.types import torch_tensors

Make = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]
# The state of one weight, by the optimizer's own names.
State = dict[str, torch.Tensor]


class TorchOptimizer(FrameworkOptimizer):
    """An optimizer that `make` gives for a list of the module's trainable parameters."""

    framework = TORCH

    def __init__(self, make: Make, model: Any) -> None:
        assert isinstance(model, TorchModel)
        super().__init__()
        self._make = make
        weights = [x.detach().cpu() for x in model.tensors.trainable]
        generator = torch.Generator().manual_seed(0)
        gradients = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in weights]
        stepped, states = self._run(weights, gradients, None)
        self._names = [tuple(state) for state in states]
        self._slots = tuple(tuple(_zeros_for(*item) for item in x.items()) for x in states)
        from_zeros = self._run(weights, gradients, self._states_of(self._zero_slots()))
        pairs = zip(_tensors_of(stepped, states), _tensors_of(*from_zeros), strict=True)
        self._has_own_first_step = not all(torch.equal(x.to(y.dtype), y) for x, y in pairs)

    def _first_slots(self, framework: str, weights: Tensors) -> Any:
        return tuple(tuple(map(torch_tensors.to_numpy, own)) for own in self._zero_slots())

    def _started(self, framework: str, weights: Any) -> Any:
        @array_computation
        def start_optimizer(weights: Any) -> Any:
            xp = weights[0].__array_namespace__()
            return tuple(
                tuple(xp.zeros(tuple(x.shape), dtype=torch_tensors.dtype_of(x)) for x in own)
                for own in self._slots
            )

        return start_optimizer(weights)

    def _step_all(
        self, weights: Tensors, gradients: Tensors, slots: Any, rate: Any, count: Any
    ) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        def stepped(states: list[State] | None) -> list[list[torch.Tensor]]:
            with _WithTensorsForNumbers():
                new_weights, new_states = self._run(weights, gradients, states)
            return [
                [
                    weight,
                    *(
                        state.get(name, old).to(old.dtype)
                        for name, old in zip(names, own, strict=True)
                    ),
                ]
                for weight, state, names, own in zip(
                    new_weights, new_states, self._names, slots, strict=True
                )
            ]

        results = stepped(self._states_of(slots))
        if self._has_own_first_step:
            choose = functools.partial(torch.where, count == 1)
            results = [
                list(map(choose, *pair)) for pair in zip(stepped(None), results, strict=True)
            ]
        return tuple(own[0] for own in results), tuple(tuple(own[1:]) for own in results)

    def _zero_slots(self) -> Any:
        return tuple(tuple(torch.zeros_like(x, device="cpu") for x in own) for own in self._slots)

    def _states_of(self, slots: Any) -> list[State]:
        pairs = zip(self._names, slots, strict=True)
        return [{k: x.clone() for k, x in zip(names, own, strict=True)} for names, own in pairs]

    def _run(
        self, weights: Tensors, gradients: Tensors, states: Sequence[State] | None
    ) -> tuple[list[torch.Tensor], list[State]]:
        """A step of a new optimizer on copied weights. Without `states`, it is its first."""
        parameters = [weight.detach().clone().requires_grad_() for weight in weights]
        optimizer = self._make(parameters)
        _check(optimizer, parameters)
        for group in optimizer.param_groups:
            group.update({key: False for key in ("capturable", "foreach", "fused") if key in group})
        for position, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            parameter.grad = None if isinstance(gradient, tuple) else gradient.clone()
            if states is not None and states[position]:
                optimizer.state[parameter] = states[position]
        settings = _numbers_in(optimizer)
        optimizer.step()
        found = [{k: x for k, x in optimizer.state[p].items() if x is not None} for p in parameters]
        is_in_tensors = all(torch.is_tensor(x) for state in found for x in state.values())
        if not is_in_tensors or _numbers_in(optimizer) != settings:
            raise TypeCheckError(
                f"{type(optimizer).__name__} keeps state in Python numbers, which a graph cannot "
                "carry from step to step. Keep it in tensors, or subclass fd.learning.Optimizer."
            )
        return [parameter.detach() for parameter in parameters], found


def _check(optimizer: Any, parameters: Sequence[torch.Tensor]) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"The function must give a torch.optim.Optimizer, not {optimizer!r:.80}. Write it as "
            "`lambda parameters: torch.optim.AdamW(parameters, lr=1e-3)`."
        )
    stepped = {id(x) for group in optimizer.param_groups for x in group["params"]}
    if not stepped <= set(map(id, parameters)):
        raise TypeCheckError(
            "The optimizer steps tensors other than those that it is given. Make it from the "
            "function's argument, a list in the order of module.parameters(), not from the module."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeCheckError("LBFGS needs several passes over each batch. Use another optimizer.")


def _numbers_in(optimizer: torch.optim.Optimizer) -> list[Any]:
    tables = [vars(optimizer), *optimizer.param_groups]
    return [(k, x) for table in tables for k, x in table.items() if type(x) in (int, float)]


def _zeros_for(name: str, like: torch.Tensor) -> torch.Tensor:
    """A slot's shape and dtype. PyTorch works out corrections from `step` in double precision."""
    dtype = torch.float64 if name == "step" else like.dtype
    return torch.empty(like.shape, dtype=dtype, device="meta")


def _tensors_of(weights: Tensors, states: Sequence[State]) -> list[torch.Tensor]:
    return [*weights, *(state[name] for state in states for name in sorted(state))]


class _WithTensorsForNumbers(TorchFunctionMode):
    """A function mode in which `.item()` gives the tensor itself, and ops take it for a number."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "item":
            return args[0].double() if args[0].is_floating_point() else args[0]
        for keyword in ("alpha", "value"):
            if torch.is_tensor(kwargs.get(keyword)) and name.startswith(("add", "sub")):
                args = (args[0], args[1] * kwargs.pop(keyword), *args[2:])
        return function(*args, **kwargs)
