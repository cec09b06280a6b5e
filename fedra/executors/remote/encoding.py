"""Turns values and programs into messages, at either end, without holding up the event loop."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from fedra.ir.program import Function
from fedra.serialization.buffers import Buffer, Buffers
from fedra.serialization.programs import encode_definition
from fedra.serialization.values import encode_value
from fedra.values.value import Value


class Encoded(NamedTuple):
    """A protobuf `Value` or `Definition`, and the buffers that it refers to."""

    message: Any
    buffers: Sequence[Buffer]

    @property
    def size(self) -> int:
        return self.message.ByteSize() + sum(map(len, self.buffers))


async def encode(content: Value | Function) -> Encoded:
    buffers = Buffers()
    if not isinstance(content, Value):
        return Encoded(await asyncio.to_thread(encode_definition, content, buffers), buffers.items)
    if content.is_small:
        return Encoded(encode_value(content, buffers), buffers.items)
    return Encoded(await asyncio.to_thread(encode_value, content, buffers), buffers.items)
