"""A user's script, which the release and today's version can each run as the driver.

Its arguments are `connect` or `listen`, a folder of credentials, and addresses. It prints JSON.
"""

import json
import sys

import fedra as fd
from tests.release import experiments
from tests.release.stored import summary_of

DATASET = "integer_ids"
PROCESSES = {
    "keras": experiments.ALGORITHMS["fed_avg"],
    "secure_mean": lambda: experiments.fed_avg(fd.aggregators.secure_mean(0.5)),
    "private": experiments.ALGORITHMS["private"],
}


def secure_sum():
    total = fd.federated_computation(lambda x: fd.federated_secure_sum(x, 100), "{int32}@CLIENTS")
    return int(total([12, 7, 30]))


def held_mean():
    return float(fd.learning.analytics.mean_and_variance(experiments.outcomes(DATASET))["mean"])


def saved_state():
    outcomes = experiments.outcomes(DATASET)
    saved = fd.loads(fd.dumps(experiments.count_rows(outcomes, fd.ClientState(100).updated_by())))
    counts = list(map(int, experiments.count_rows(outcomes, saved)))
    saved.release()
    return counts


def scaffold():
    process = experiments.scaffold()
    return summary_of(process, experiments.train(process, experiments.examples(DATASET), 5))


def trained_on(data, name):
    process = PROCESSES[name]()
    history = fd.learning.fit(process, data, rounds=3, batch_size=3, seed=1, progress=False)
    return {"weights": summary_of(process, history)["weights"], "loss": history["loss"]}


def outcome_of(task, *arguments):
    try:
        return task(*arguments)
    except fd.errors.FedraError as error:
        return {"error": str(error)}


def main(way, credentials, *addresses):
    if way == "connect":
        runtime = fd.connect(addresses, credentials=credentials, timeout=120)
    else:
        sites = ["east", "west"]
        runtime = fd.listen(*addresses, credentials=credentials, workers=sites, timeout=120)
    with runtime:
        tasks = (secure_sum, held_mean, saved_state, scaffold)
        outcomes = {task.__name__: outcome_of(task) for task in tasks}
        for name in PROCESSES:
            outcomes[name] = outcome_of(trained_on, experiments.examples(DATASET), name)
    print(json.dumps(outcomes))  # noqa: T201


if __name__ == "__main__":
    main(*sys.argv[1:])
