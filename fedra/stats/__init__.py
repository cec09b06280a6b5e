"""Statistics of the clients' rows, as if the rows were pooled. Only sums leave a site.

Each function takes `ClientData` or held data, before any `select`, and names the columns that it
uses. It leaves out the rows that lack a value in those, and counts them. A result prints as a
table, and has `summary()`, `to_pandas()` and `to_csv(path)`. They need the extra `stats`.
"""

from fedra.stats.baseline import table1
from fedra.stats.curves import kaplan_meier, logrank
from fedra.stats.descriptive import correlation, crosstab, describe, t_test
from fedra.stats.regression import cox, glm

__all__ = [
    "correlation",
    "cox",
    "crosstab",
    "describe",
    "glm",
    "kaplan_meier",
    "logrank",
    "t_test",
    "table1",
]
