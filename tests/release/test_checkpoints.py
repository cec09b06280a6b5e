"""`fit` resumes from the release's checkpoints, with no warning, and trains as the release did."""

import csv

import pytest

from tests.release import experiments
from tests.release.stored import assert_same_metrics, assert_same_training, copy_of, read_json

# The recorded "ditto" does send only the change of its second leg, which today gets a warning.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:The client update trains on from an earlier update"
)


@pytest.mark.parametrize("name", experiments.ALGORITHMS)
def test_a_resumed_run_ends_where_the_releases_did(name, tmp_path):
    folder = copy_of(f"checkpoints/{name}", tmp_path)
    expected = read_json(folder / "expected.json")
    process, data = experiments.ALGORITHMS[name](), experiments.clients()

    # Equal rows alone would not show a resume, since a run from the start repeats them.
    assert experiments.train(process, data, 0, folder).state.round == 2
    assert_same_training(process, experiments.train(process, data, 2, folder), expected["stopped"])
    # The last call resumes from today's checkpoint, which has replaced the release's.
    experiments.train(process, data, 3, folder)
    assert_same_training(process, experiments.train(process, data, 5, folder), expected["resumed"])

    with (folder / "log.csv").open() as log:
        logged = [float(row["loss"]) for row in csv.DictReader(log)]
    assert logged == pytest.approx([row["loss"] for row in expected["resumed"]["rows"]], rel=1e-4)


def test_a_private_run_with_secret_draws_keeps_its_weights_and_its_epsilon(tmp_path):
    folder = copy_of("checkpoints/secret_draws", tmp_path)
    expected = read_json(folder / "expected.json")
    process, data = experiments.private_with_secret_draws(), experiments.clients()

    assert_same_training(process, experiments.train(process, data, 2, folder), expected["stopped"])
    spent = [{"epsilon": row["epsilon"]} for row in expected["resumed"]["rows"]]
    assert_same_metrics(experiments.train(process, data, 5, folder).rows, spent)
