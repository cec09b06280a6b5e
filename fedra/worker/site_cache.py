"""The cache at a worker, which spares it the work of answering the same question twice."""

from fedra.data.site_functions.base import Reach, SiteFunction
from fedra.executors.caching import SMALL_RESULT_BYTES, CachingExecutor, Identified
from fedra.executors.protocol import Callee
from fedra.executors.request import Compound, Key, Request
from fedra.values.clients import Clients
from fedra.values.value import Value


class SiteCache(CachingExecutor):
    """One session's cache of small results, including those that come from the site's data.

    Only a worker can know that its held data has not changed, so the driver keeps no such result.
    """

    async def answer(self, request: Request) -> Value:
        if _may_read_site(request):
            return await super().answer(request)
        # The driver's own cache answers repeats of a call on nothing but what the driver sent.
        return await self._inner.answer(request)

    async def _identify_value(self, used: list[str], value: Value) -> Identified:
        """The driver says which values to keep, by holding on to them."""
        if any(isinstance(part, Clients) for part in value.parts):
            return Identified(value, None)  # The driver supplies these clients, so it caches too.
        fingerprint = await self._fingerprint(value)
        return Identified(value, None if fingerprint is None else fingerprint[0])

    async def _is_pure(self, function: Callee) -> bool:
        if isinstance(function, SiteFunction):
            return function.reach is not Reach.CHANGES_SITE
        return await super()._is_pure(function)

    def _may_be_asked_again(self, identified: Identified, result: Value) -> bool:
        return result.size <= SMALL_RESULT_BYTES


def _may_read_site(request: Request) -> bool:
    if isinstance(request, Compound):
        return any(map(_may_read_site, request.operands))
    return isinstance(request, Key | SiteFunction)
