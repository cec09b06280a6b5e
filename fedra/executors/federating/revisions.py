"""Tells the user to upgrade a worker that lacks something which a call needs."""

from collections.abc import Iterable

from fedra.errors import RefusedError
from fedra.executors.federating.worker_proxy import WorkerProxy


def require_revision(sites: Iterable[WorkerProxy], revision: int, purpose: str) -> None:
    """`purpose` starts a sentence, as in "To train privately"."""
    if outdated := [site.name for site in sites if site.revision < revision]:
        raise RefusedError(
            f"{purpose}, a worker needs a newer Fedra. Upgrade Fedra at {', '.join(outdated)}."
        )
