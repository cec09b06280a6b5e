"""The quantization settings that users choose, and the grids they lead to, on the driver."""

from collections.abc import Callable
from typing import Any, Literal

import attrs
import numpy as np

from fedra import ranges

_BITS = ranges.Range(2, 16, has_most=True, is_whole=True)
_NARROWEST = 1e-30

Validator = Callable[[Any, Any, Any], None]


def one_of(*choices: Any) -> Validator:
    def check(_: Any, field: Any, value: Any) -> None:
        if not any(type(value) is type(choice) and value == choice for choice in choices):
            known = ", ".join(map(repr, choices))
            raise ValueError(f"{field.name} must be one of {known}, not {value!r:.80}.")

    return check


def none_or(kind: type) -> Validator:
    def check(_: Any, field: Any, value: Any) -> None:
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{field.name} must be a {kind.__name__} or None, not {value!r:.80}.")

    return check


@attrs.frozen(kw_only=True)
class Scheme:
    """A rule for turning a tensor's histogram into a grid of integers, which always includes zero.

    Args:
        bits: From 2 to 16.
        method: "min_max" covers all that was seen. "kl" and "total_variation" clip where that
            brings the quantized distribution closest to the real one, by that measure.
        symmetric: Whether the integer 0 stands for zero. Otherwise there is an offset.
        signed: Whether integers may be negative. If they are unsigned and have no offset, negative
            values become zero.
    """

    bits: int = attrs.field(default=8, validator=_BITS)
    method: Literal["min_max", "kl", "total_variation"] = attrs.field(
        default="min_max", validator=one_of("min_max", "kl", "total_variation")
    )
    symmetric: bool = attrs.field(default=False, validator=one_of(False, True))
    signed: bool = attrs.field(default=True, validator=one_of(False, True))


def _bits_or_none(_: Any, field: Any, value: int | None) -> None:
    if value is not None:
        _BITS.check(field.name, value)


def _as_tile(given: Any) -> Any:
    if given is None:
        return None
    if not isinstance(given, list | tuple) or len(given) != 2:
        raise ValueError(f"tile must be (inputs, outputs), such as (64, 64), not {given!r:.80}.")
    return tuple(int(ranges.COUNT.check("Each size of a tile", size)) for size in given)


@attrs.frozen(kw_only=True)
class Quantize:
    """The transform that quantizes a layer. A setting of None leaves that part in floating point.

    Args:
        activations: The scheme for the tensors that go into the layer, and for the one that comes
            out after its bias and ReLU.
        outputs: The scheme for what a matrix product or convolution accumulates, before its bias.
        weight_bits: From 2 to 16. Weights are signed and symmetric.
        weight_scales: Whether one scale serves the whole "tensor", an output "channel" or a "tile".
        tile: How many inputs and outputs a tile has, when the weights are seen as a matrix.
    """

    activations: Scheme | None = attrs.field(default=Scheme(), validator=none_or(Scheme))
    outputs: Scheme | None = attrs.field(default=None, validator=none_or(Scheme))
    weight_bits: int | None = attrs.field(default=8, validator=_bits_or_none)
    weight_scales: Literal["tensor", "channel", "tile"] = attrs.field(
        default="channel", validator=one_of("tensor", "channel", "tile")
    )
    tile: tuple[int, int] | None = attrs.field(default=None, converter=_as_tile)

    def __attrs_post_init__(self) -> None:
        if (self.weight_scales == "tile") != (self.tile is not None):
            raise ValueError("weight_scales='tile' and tile=(inputs, outputs) go together.")


@attrs.frozen
class Grid:
    """The values `scale * (integer - zero_point)`, for the integers from `least` to `most`."""

    scale: float
    zero_point: int
    least: int
    most: int

    @classmethod
    def covering(cls, low: float, high: float, scheme: Scheme) -> "Grid":
        """The grid of a scheme that covers a range, and zero."""
        least = -(2 ** (int(scheme.bits) - 1)) if scheme.signed else 0
        most = least + 2 ** int(scheme.bits) - 1
        low, high = min(low, 0), max(high, 0)
        if scheme.symmetric and not scheme.signed:
            low = 0
        if high - low < _NARROWEST:  # Any grid holds a tensor of zeros.
            low, high = 0, 1
        if scheme.symmetric:
            scale, zero_point = max(high, -low) / most, 0
        else:
            scale = (high - low) / (most - least)
            zero_point = least + round(-low / scale)
        return cls(float(np.float32(scale)), zero_point, least, most)

    @property
    def int8_zero_point(self) -> int:
        """The zero point with which int8 holds the same values, if the grid has 8 bits."""
        return self.zero_point - self.least - 128

    @property
    def low(self) -> float:
        return self.scale * (self.least - self.zero_point)

    @property
    def high(self) -> float:
        return self.scale * (self.most - self.zero_point)
