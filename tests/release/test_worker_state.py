"""Today's workers open the release's state folders, and the files that refer to them still work."""

import pytest

import fedra as fd
from tests.release import experiments, sites
from tests.release.stored import DATA, assert_same_training, copy_of, read_json

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def scaffold():
    return experiments.scaffold()


@pytest.mark.parametrize("kind", sites.DATASETS)
def test_saved_state_and_checkpoints_find_their_clients(kind, scaffold, tmp_path):
    folder = copy_of(f"sites/{kind}", tmp_path)
    with sites.connected(kind, DATA / "sites" / "files", folder):
        for dataset in sites.DATASETS[kind]:
            run, outcomes = folder / dataset, experiments.outcomes(dataset)
            assert (
                experiments.train(scaffold, experiments.examples(dataset), 0, run).state.round == 2
            )
            history = experiments.train(scaffold, experiments.examples(dataset), 5, run)
            assert_same_training(scaffold, history, read_json(run / "expected.json"))

            # It started at 100, and the release counted each client's rows twice.
            sizes = [3, 4, 5, 6] if dataset.endswith("_ids") else [7, 11]
            seen = fd.load(run / "seen.fedra")
            later = experiments.count_rows(outcomes, seen.updated_by())
            assert experiments.count_rows(outcomes, seen) == [100 + 3 * size for size in sizes]
            assert experiments.count_rows(outcomes, later) == [100 + 4 * size for size in sizes]
            seen.release()
