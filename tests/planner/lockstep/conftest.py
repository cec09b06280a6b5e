import pytest

from fedra.backends.lockstep import Lockstep
from fedra.planner.lockstep import plans, schedule, weights


@pytest.fixture
def variants(monkeypatch):
    """What has run, as words such as "groups" and "factors". Small models then get everything."""
    monkeypatch.setattr(weights, "LEAST_ENTRIES", 1)
    monkeypatch.setattr(plans.Weight, "pays_for", lambda self, batch, rows: rows >= 0)
    monkeypatch.setattr(plans, "_LEAST_MATRIX_ALONE", 1)
    monkeypatch.setattr(plans, "_LEAST_TABLE_ALONE", 1)
    monkeypatch.setattr(schedule, "_MOST_UNROLLED_STEPS", 0)
    seen, run_parts = set(), Lockstep._run_parts

    def recording(self, parts, masks, *rest):
        try:
            results = run_parts(self, parts, masks, *rest)
        except Exception:
            seen.add("failure with masks" if masks else "failure")
            raise
        for part in (part for part in parts if part.variant):
            kind = "groups" if part.variant.is_for_groups else "alone"
            kind = "unrolled" if part.variant.unrolled else kind
            seen.add(f"factors, {kind}" if self._has_factors(part.variant) else kind)
        return results

    monkeypatch.setattr(Lockstep, "_run_parts", recording)
    return seen


@pytest.fixture
def unrolling(variants, monkeypatch):
    """Lets groups be unrolled, which `variants` by itself does not."""
    monkeypatch.setattr(schedule, "_MOST_UNROLLED_STEPS", 3)
    monkeypatch.setattr(schedule, "_MOST_UNROLLED_OPS", 10**6)
