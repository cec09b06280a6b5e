"""Explains a program to a site's data steward, who decides whether it may run there.

The program comes from a driver, so nothing here runs it or believes its names. `outputs` follows
the site's data through the plan, `leaves` does so inside each format of leaf, and both use the
format-neutral `rules`. `risks` turns what they find into warnings. The `audit_` modules summarize
what programs did afterwards.
"""

from fedra.review.comparing import comparison
from fedra.review.reporting import report

__all__ = ["comparison", "report"]
