"""The executor behind `local(debug=True)`, which has leaves run as the Python that made them."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from fedra.backends.protocol import Backend, Cancellation, Executable, summary_of
from fedra.errors import ExecutionError
from fedra.executors.context import call_context, current_call
from fedra.executors.layers import Layer
from fedra.executors.request import Request
from fedra.formats.effects import effects_of
from fedra.ir.leaf import Effect, Leaf
from fedra.language import leaves
from fedra.language.tracing import Closure
from fedra.values.value import Value


class DebuggingExecutor(Layer):
    """An executor that puts a backend for each call's own Python functions ahead of `backends`."""

    def __init__(self, inner: Layer, backends: tuple[Backend, ...]) -> None:
        self._inner, self._backends = inner, backends

    async def answer(self, request: Request) -> Value:
        call = current_call()
        python = _Python({each.function.digest: each for each in call.traced_leaves})
        try:
            with call_context(backends=(python, *(call.backends or self._backends))):
                return await self._inner.answer(request)
        except ExecutionError as failure:
            if python.error is None:
                raise
            if failure.client is not None:
                python.error.add_note(f"The client was {failure.client!r}.")
        raise python.error

    async def close(self) -> None:
        await self._inner.close()


@attrs.define(eq=False)
class _Python:
    """A backend that calls the function which a leaf was traced from.

    Attributes:
        error: What such a function raised. It is kept so that its traceback reaches the user.
    """

    _closures: Mapping[str, Closure]
    error: Exception | None = None
    name = "python"
    fuse = False

    def why_not(self, leaf: Leaf) -> str | None:
        if leaf.digest not in self._closures:
            return "the leaf was not traced in this process"
        if Effect.LOCAL_STATE in effects_of(leaf):
            return "its Python function would change variables that should start afresh"
        return None

    def compile(self, leaf: Leaf) -> Executable:
        def run(arguments: Sequence[Any], _: Cancellation) -> Sequence[Any]:
            try:
                return leaves.run_again(self._closures[leaf.digest], arguments)
            except Exception as error:
                self.error = error
                raise ExecutionError("Its function failed.", detail=summary_of(error)) from None

        return run
