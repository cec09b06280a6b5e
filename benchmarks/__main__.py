"""Runs the measurements in turn, checks that the systems agree, and prints the ratios."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np

from benchmarks import environments, reporting
from benchmarks.environments import PEERS, measure, measure_in_turns
from benchmarks.workloads import WORKLOADS

# FedJAX orders and pads batches in its own way. The others see exactly the same batches.
_ACCURACY_TOLERANCE = 0.03
# These are far behind, so each runs once. The others are closer than the noise, so they take turns.
_RUN_ALONE = PEERS.keys() - {"fedjax"}
# These are for single workloads. A trial is written by hand, to show what could be reached.
_IN_LOCKSTEP = {"trial": {"system": "trial"}, "torch_trial": {"system": "torch_lockstep_trial"}}
_ONE_BY_ONE = {name: {"system": name} for name in ("loop_trial", "torch_trial")}
_SPECIAL = {
    "devices": _IN_LOCKSTEP,
    "mlp": _IN_LOCKSTEP | {"fedra on workers": {"system": "fedra", "workers": 2}},
    "uneven": {"trial": {"system": "padded_trial"}} | _ONE_BY_ONE,
    "words": _ONE_BY_ONE,
}


def accuracy(workload, weights):
    import torch

    module, (inputs, labels) = workload.torch_model(torch), workload.test_set()
    workload.load(module, weights)
    with torch.no_grad():
        return float(np.mean(module(torch.from_numpy(inputs)).argmax(1).numpy() == labels))


def systems_for(workload, peers):
    """The name of each system that can run a workload, and the options for measuring it."""
    names = ["fedra", "fedra_torch", "plain_torch", *peers]
    if not hasattr(workload, "keras_model"):
        names = [name for name in names if name.endswith("torch")]
    return {name: {"system": name} for name in names} | _SPECIAL.get(workload.name, {})


def training(workload, peers, repeats):
    systems = systems_for(workload, peers)
    runs = {name: [] for name in systems}
    alone = [{name: systems.pop(name)} for name in runs if name in _RUN_ALONE]
    for together in [*[systems] * repeats, *alone]:
        for name, (figures, weights) in measure_in_turns(workload.name, together).items():
            runs[name].append(figures | {"accuracy": accuracy(workload, weights)})
            click.echo(f"{workload.name}, {name}: {runs[name][-1]}", err=True)
    return {
        name: {key: statistics.median(run[key] for run in each) for key in each[0]}
        for name, each in runs.items()
    }


def small_calls(peers):
    measured = {system: measure(system, "small") for system in ["fedra", *{"tff"} & set(peers)]}
    for _, arrays in measured.values():
        for theirs, ours in zip(arrays, measured["fedra"][1], strict=True):
            np.testing.assert_allclose(theirs, ours, atol=1e-6)
    return {system: figures for system, (figures, _) in measured.items()}


def imports():
    def seconds(module):
        script = f"import timeit; print(timeit.timeit('import {module}', 'gc.enable()', number=1))"
        return float(subprocess.check_output([sys.executable, "-c", script]))

    turns = [(seconds("numpy"), seconds("fedra"), until_a_worker_answers()) for _ in range(11)]
    return dict(zip(("numpy", "fedra", "worker"), np.median(turns, axis=0).tolist(), strict=True))


def until_a_worker_answers():
    """The seconds from launching a worker to the result of its first array program."""
    import fedra as fd

    total = fd.federated_computation(
        lambda x: fd.federated_sum(fd.federated_map(lambda n: n + 1, x)), "{int32}@CLIENTS"
    )
    started = time.perf_counter()
    with fd.launch_workers(1) as addresses, fd.connect(addresses):
        assert total([1, 2]) == 5
        return time.perf_counter() - started


def secure_mean():
    """The mlp workload on data that four workers hold."""
    runs = {
        name: measure("fedra", "mlp", workers=4, **options)
        for name, options in (("plain", {}), ("secure", {"clip_norm": 10}))
    }
    return {
        name: figures | {"accuracy": accuracy(WORKLOADS["mlp"], weights)}
        for name, (figures, weights) in runs.items()
    }


def printed_by(module):
    return lambda _: json.loads(environments.run(sys.executable, f"benchmarks.{module}"))


_PARTS = {
    "small": small_calls,
    "imports": lambda _: imports(),
    "secure": lambda _: secure_mean(),
    **{
        module: printed_by(module)
        for module in ("remote", "growth", "data", "size", "backends", "actors")
    },
}
# It needs a GPU, so it runs only if it is named.
_GPU = {"gpu": printed_by("gpu")}


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice([*WORKLOADS, *_PARTS, *_GPU]))
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice(list(PEERS)),
    default=list(PEERS),
    help="Repeatable. By default, all.",
)
@click.option(
    "--repeats",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="Runs of Fedra, of FedJAX, and of the loops without a framework.",
)
@click.option(
    "--chart", type=click.Path(path_type=Path), help="Draw the time per round into this file."
)
@click.option(
    "--set-up-only",
    is_flag=True,
    help="Install the peers, so that the run itself needs no network.",
)
def main(parts, peers, repeats, chart, set_up_only):
    """Measure the PARTS, by default all but gpu. The machine must be otherwise idle."""
    for peer in peers if not parts or {*WORKLOADS, "small"} & set(parts) else ():
        environments.python_of(peer)
    if set_up_only:
        return
    parts = parts or [*WORKLOADS, *_PARTS]
    rounds = {
        name: training(WORKLOADS[name], peers, repeats) for name in parts if name in WORKLOADS
    }
    others = {name: (_PARTS | _GPU)[name](peers) for name in parts if name not in WORKLOADS}
    if rounds:
        others["arithmetic"] = printed_by("arithmetic")(peers)
    click.echo(reporting.tables(rounds, others))
    if chart:
        reporting.draw(rounds, chart)
    for name, systems in rounds.items():
        ours = systems.get("fedra", systems["fedra_torch"])
        for system, figures in systems.items():
            if abs(figures["accuracy"] - ours["accuracy"]) > _ACCURACY_TOLERANCE:
                raise click.ClickException(
                    f"On {name}, {system} reached another accuracy, so its time is no measure."
                )


if __name__ == "__main__":
    main()
