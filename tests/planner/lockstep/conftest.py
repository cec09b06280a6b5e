import pytest

from fedra.backends.lockstep import Lockstep
from fedra.planner.lockstep import plans, weights


@pytest.fixture
def variants(monkeypatch):
    """What has run, as words such as "groups" and "factors". Small models then get everything."""
    monkeypatch.setattr(weights, "LEAST_ENTRIES", 1)
    monkeypatch.setattr(weights, "_MOST_GROWTH", 1000)
    monkeypatch.setattr(plans, "_LEAST_MATRIX_ALONE", 1)
    monkeypatch.setattr(plans, "_LEAST_TABLE_ALONE", 1)
    seen, run_parts = set(), Lockstep._run_parts

    def recording(self, parts, masks, *rest):
        try:
            results = run_parts(self, parts, masks, *rest)
        except Exception:
            seen.add("failure with masks" if masks else "failure")
            raise
        for part in (part for part in parts if part.variant):
            kind = "groups" if part.variant.is_for_groups else "alone"
            seen.add(f"factors, {kind}" if self._has_factors(part.variant) else kind)
        return results

    monkeypatch.setattr(Lockstep, "_run_parts", recording)
    return seen
