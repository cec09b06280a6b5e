"""Every program that `fd.stats` runs at a site. Each is one sum over the clients.

A program is a pure function of its description, which is a small frozen value that can be written
as JSON and has no name of a column. Whatever else changes from call to call is an argument.
"""

import functools
from typing import Any

from fedra.arrays import extensions
from fedra.language.computation import Computation
from fedra.language.decorators import array_computation, federated_computation
from fedra.language.operators import federated_broadcast, federated_map, federated_sum
from fedra.stats.programs.base import Description
from fedra.stats.programs.counts import Completeness, Digits, Frequencies, GridCounts
from fedra.stats.programs.levels import LevelSketch
from fedra.stats.programs.linear_models import GlmFit, GlmStep
from fedra.stats.programs.moments import Moments, Products
from fedra.stats.programs.risk_sets import CoxStep, LogRank
from fedra.stats.programs.secure import secure_sum
from fedra.types import CLIENTS, SERVER, FederatedType, StructType

PROGRAMS: dict[str, type[Description]] = {
    "completeness": Completeness,
    "levels": LevelSketch,
    "frequencies": Frequencies,
    "moments": Moments,
    "digits": Digits,
    "products": Products,
    "glm_step": GlmStep,
    "glm_fit": GlmFit,
    "cox_step": CoxStep,
    "grid_counts": GridCounts,
    "log_rank": LogRank,
}


@functools.lru_cache(maxsize=256)
def program_of(description: Description, *, is_secure: bool) -> Computation:
    """The computation of the rows and a struct of arguments. Its sums include a count of `rows`."""

    def of_client(rows: Any, arguments: Any) -> dict[str, Any]:
        given = {name: arguments[name] for name in description.arguments}
        return {"rows": extensions.count(rows, 0), **description.sums(rows, **given)}

    def program(rows: Any, arguments: Any) -> Any:
        own = federated_map(array_computation(of_client), (rows, federated_broadcast(arguments)))
        return secure_sum(own) if is_secure else federated_sum(own)

    (name,) = (name for name, kind in PROGRAMS.items() if kind is type(description))
    program.__name__ = program.__qualname__ = name
    rows = FederatedType(description.rows, CLIENTS)
    arguments = FederatedType(StructType(description.arguments), SERVER)
    return federated_computation(program, rows, arguments)
