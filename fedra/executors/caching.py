"""The executor that avoids sending a value, or making a pure call, twice.

The driver has one in front of each worker. A worker has one for each session, in `site_cache`.
"""

import asyncio
import collections
import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from fedra.data.site_functions.base import Reach, SiteFunction
from fedra.data.site_functions.client_keyed import KeyedByClient
from fedra.data.site_functions.dataset_views import HeldView
from fedra.errors import RefusedError, WorkerError
from fedra.executors.adapters import as_layer
from fedra.executors.context import current_call
from fedra.executors.layers import Layer
from fedra.executors.protocol import Callee, Executor
from fedra.executors.request import Call, Compound, Key, Request, Selection, note_keys
from fedra.executors.retention import Retention
from fedra.executors.tasks import Shared
from fedra.formats.effects import effects_of
from fedra.ir.leaf import Effect, Leaf
from fedra.ir.program import Program, functions_in
from fedra.planner.stages import Stage
from fedra.values.digests import digest_of
from fedra.values.value import Value

DEFAULT_CACHE_BYTES = 2**30
SMALL_RESULT_BYTES = 2**18
# Below this size, sending a value again costs less than having it kept.
_WORTH_KEEPING_BYTES = 2**8
_LONGEST_DESCRIPTION = 2**9


class Identified(NamedTuple):
    """A request for the inner executor, and what the cache knows about it.

    Attributes:
        digest: It is equal for requests that are sure to have equal values. It is None if the value
            is random, has side effects, or is too large to hash.
        is_fleeting: Whether it uses a value that will soon be replaced, such as a round's weights.
    """

    request: Request
    digest: str | None
    is_fleeting: bool = False


class CachingExecutor(Layer):
    """An executor that knows values by their content and type, and reuses results of pure calls.

    Equal requests that are in flight at the same time share their work. When one fails, the cache
    drops all that the failure could have come from.

    Args:
        inner: The executor to wrap.
        max_bytes: A bound on the values kept in `inner` and the results kept here.
    """

    def __init__(self, inner: Executor, *, max_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        self._inner = as_layer(inner)
        # For a value or function, the key that `inner` keeps it under. For a call, its result.
        self._kept = Retention[Identified](max_bytes)
        self._in_flight = weakref.WeakValueDictionary[str, Shared[Value]]()
        # The digests of values whose sealed arrays are gone. Any thread may add to it.
        self._expired = collections.deque[str]()

    @property
    def size(self) -> int:
        """The bytes that are kept."""
        return self._kept.size

    def __len__(self) -> int:
        return len(self._kept)

    async def answer(self, request: Request) -> Value:
        while self._expired:
            self._kept.discard(self._expired.popleft())
        used: list[str] = []
        await note_keys(request, self, functools.partial(self._note, used), takes_over=True)
        identified = await self._identify(used, request)
        try:
            if identified.digest is None or identified.digest in used:
                return await self._inner.answer(identified.request)
            return await self._result(identified.digest, identified)
        except (WorkerError, RefusedError):
            self.clear()
            raise
        except Exception:
            # A value that the inner executor could not take shows only when it is used.
            for digest in used:
                self._kept.discard(digest)
            raise

    def clear(self, *, max_bytes: int | None = None) -> None:
        """Forgets everything, and takes a new bound if given. Handles in use stay valid."""
        self._kept = Retention(self._kept.max_bytes if max_bytes is None else max_bytes)
        self._in_flight.clear()

    async def close(self) -> None:
        self.clear()
        await self._inner.close()

    async def _result(self, digest: str, identified: Identified) -> Value:
        name = f"result of {digest}"
        if (kept := self._kept.get(name)) is not None and isinstance(kept.request, Value):
            current_call().count(cache_hits=1)
            return kept.request
        work = Shared(functools.partial(self._inner.answer, identified.request))
        try:
            result = await self._in_flight.setdefault(digest, work).result()
        except Exception:
            self._in_flight.pop(digest, None)
            raise
        if self._may_be_asked_again(identified, result):
            self._kept.put(name, Identified(result, digest), result.size)
        return result

    def _may_be_asked_again(self, identified: Identified, result: Value) -> bool:
        """A model's update would take as much memory as the model, and never be asked for again."""
        return not identified.is_fleeting or result.size <= SMALL_RESULT_BYTES

    async def _note(self, used: list[str], source: Request) -> Identified:
        """The inner executor gets a key of its own, which lives as long as the note does."""
        identified = await self._identify(used, source)
        if isinstance(identified.request, Key):
            return identified
        return identified._replace(request=Key(identified.request))

    async def _identify(self, used: list[str], request: Request) -> Identified:
        """Puts keys in place of what is worth keeping, and adds their digests to `used`."""
        if isinstance(request, Key):
            return request.note_of(self)
        if isinstance(request, Value):
            return await self._identify_value(used, request)
        if not isinstance(request, Compound):
            return await self._identify_function(used, request)
        operands = [await self._identify(used, operand) for operand in request.operands]
        requests, digests, are_fleeting = zip(*operands, strict=True) if operands else ((), (), ())
        digest = None if None in digests else _digest(request, digests)
        if requests != request.operands:
            request = request.with_operands(requests)
        return Identified(request, digest, any(are_fleeting))

    async def _identify_value(self, used: list[str], value: Value) -> Identified:
        if (fingerprint := await self._fingerprint(value)) is None:
            return Identified(value, None)
        digest, size = fingerprint
        if size < _WORTH_KEEPING_BYTES:
            return Identified(value, digest)
        used.append(digest)
        if (kept := self._kept.get(digest)) is not None:
            current_call().count(cache_hits=1)
            return kept
        seal = value.seal
        is_lasting = seal is not None and seal.is_lasting
        identified = Identified(Key(value), digest, is_fleeting=seal is not None and not is_lasting)
        if identified.is_fleeting:
            weakref.finalize(seal, self._expired.append, digest)
        self._kept.put(digest, identified, size, will_be_reused=is_lasting)
        return identified

    async def _identify_function(self, used: list[str], function: Callee) -> Identified:
        if isinstance(function, SiteFunction) and function.reach is Reach.CHANGES_SITE:
            return Identified(function, None)  # Nearly each of these is used only once.
        used.append(function.digest)
        if (kept := self._kept.get(function.digest)) is None:
            digest = function.digest if await self._is_pure(function) else None
            kept = Identified(Key(function), digest)
            size = len(function.payload) if isinstance(function, Leaf) else 0
            self._kept.put(function.digest, kept, size)
        return kept

    async def _fingerprint(self, value: Value) -> tuple[str, int] | None:
        """The digest and size, unless the value is too large to keep or is not at this machine."""
        if value.is_small or value.is_hashed:
            return value.fingerprint
        is_elsewhere = any(isinstance(part, HeldView | KeyedByClient) for part in value.parts)
        if is_elsewhere or value.least_size > self._kept.max_bytes:
            return None
        return await asyncio.to_thread(lambda: value.fingerprint)

    async def _is_pure(self, function: Callee) -> bool:
        if isinstance(function, Stage):
            effects = await asyncio.to_thread(lambda: function.effects)
        elif isinstance(function, Leaf | Program):
            leaves = [inner for inner in functions_in(function) if isinstance(inner, Leaf)]
            effects = await asyncio.to_thread(effects_of, *leaves)
        else:
            return isinstance(function, SiteFunction) and function.reach is Reach.NOTHING
        return not effects & (Effect.RANDOM | Effect.EXTERNAL)


def _digest(request: Compound, of_operands: Sequence[str]) -> str:
    """A short description serves as its own digest, which saves hashing it."""
    description = f"{_label(request)} of ({' '.join(of_operands)})"
    return description if len(description) <= _LONGEST_DESCRIPTION else digest_of(description)


def _label(request: Compound) -> str:
    """All that decides the value of a request, apart from its operands."""
    if isinstance(request, Call):
        call = current_call()
        return f"call with {call.backends} {call.num_clients}"
    if isinstance(request, Selection):
        return f"select {request.index}"
    return f"struct {request.type_signature.names}"
