"""The measurements as Markdown tables, and as a chart."""

import math

_LABELS = {
    "fedra": "Fedra with Keras",
    "fedra_torch": "Fedra with PyTorch",
    "trial": "Factors by hand",
    "loop_trial": "TensorFlow's loop by hand",
    "torch_trial": "PyTorch's kernels by hand",
    "plain_torch": "A plain PyTorch loop",
    "fedjax": "FedJAX",
    "tff": "TensorFlow Federated",
    "pfl": "pfl with Keras",
    "pfl_torch": "pfl with PyTorch",
    "flower": "Flower with Keras",
    "flower_torch": "Flower with PyTorch",
}
# Each row is the time of one system, divided by that of another.
_RATIOS = {
    "With Keras, times as fast as FedJAX": ("fedjax", "fedra"),
    "With Keras, time against factors by hand": ("fedra", "trial"),
    "With PyTorch, times as fast as a plain loop": ("plain_torch", "fedra_torch"),
    "With PyTorch, time against Keras": ("fedra_torch", "fedra"),
    "Factors by hand, times as fast as FedJAX": ("fedjax", "trial"),
    "TensorFlow's loop by hand, times as fast as FedJAX": ("fedjax", "loop_trial"),
    "PyTorch's kernels by hand, times as fast as a plain loop": ("plain_torch", "torch_trial"),
    "PyTorch's kernels by hand, time against Keras": ("torch_trial", "fedra"),
}


def tables(rounds, others):
    parts = [_by_system(rounds, others["arithmetic"]), _ratios(rounds)] if rounds else []
    parts += [_first_rounds(rounds), _comparisons(rounds, others), *_growth(others.get("growth"))]
    parts += [*_data(others.get("data")), *_sizes(others.get("size"))]
    parts += [_secure(others.get("secure", {})), _backends(others.get("backends", {}))]
    parts += [_on_gpu(others.get("gpu", {}))]
    parts += [_actors(job, runs) for job, runs in others.get("actors", {}).items()]
    return "\n\n".join(_table(rows) for rows in parts if len(rows) > 1)


def draw(rounds, path):
    from matplotlib.figure import Figure

    figure = Figure((10, 5.2), layout="constrained")
    axes = figure.subplots(2, math.ceil(len(rounds) / 2), sharey=True, squeeze=False).flat
    names = [name for name in _LABELS if not name.endswith("trial")]
    for axis, (workload, systems) in zip(axes, rounds.items(), strict=False):
        seconds = [systems[name]["round"] if name in systems else 0 for name in names]
        colours = ["tab:blue" if name.startswith("fedra") else "tab:gray" for name in names]
        bars = axis.barh([_LABELS[name] for name in names], seconds, color=colours)
        axis.bar_label(bars, [f"{each:.2f}" if each else "" for each in seconds], padding=2)
        axis.set(
            title=workload, xlim=(0, 1.3 * max(seconds)), xticks=[], ylim=(len(names) - 0.4, -0.6)
        )
        axis.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Seconds per round", fontsize="medium")
    figure.savefig(path, metadata={"Software": None})


def _by_system(rounds, arithmetic):
    def cell(figures):
        return f"{figures['round']:.3f} ({figures['accuracy']:.3f})" if figures else ""

    rows = [["Seconds per round (accuracy)", *rounds]]
    rows += [
        [label, *(cell(x.get(name)) for x in rounds.values())] for name, label in _LABELS.items()
    ]
    limit = f"The products alone, at {arithmetic['rate'] / 1e9:.0f} GFLOP/s"
    rows.append([limit, *(f"{arithmetic[name]:.3f}" for name in rounds)])
    return [row for row in rows if any(row[1:])]


def _ratios(rounds):
    def ratio(systems, over, under):
        has_both = over in systems and under in systems
        return f"{systems[over]['round'] / systems[under]['round']:.2f}" if has_both else ""

    rows = [["Ratio", *rounds]]
    rows += [
        [label, *(ratio(x, *pair) for x in rounds.values())] for label, pair in _RATIOS.items()
    ]
    return [row for row in rows if any(row[1:])]


def _first_rounds(rounds):
    rows = [["Building and the first round", *rounds]]
    for name in ("fedra", "fedra_torch", "plain_torch", "fedjax"):
        firsts = (_time(x[name]["first"]) if name in x else "" for x in rounds.values())
        rows.append([_LABELS[name], *firsts])
    return [row for row in rows if any(row[1:])]


def _comparisons(rounds, others):
    rows = [["Measure", "Fedra", "Baseline", "Baseline's time", "Fedra is"]]

    def add(measure, ours, baseline, theirs):
        verdict = (
            f"{theirs / ours:.1f}x faster" if ours <= theirs else f"{ours / theirs:.2f}x slower"
        )
        rows.append([measure, _time(ours), baseline, _time(theirs), verdict])

    if systems := rounds.get("mlp"):
        held, local = systems["fedra on workers"]["round"], systems["fedra"]["round"]
        add("A round of mlp, held by two workers", held, "in process", local)
    if "tff" in (small := others.get("small", {})):
        add("A warm scalar call", small["fedra"]["scalar"], "TFF", small["tff"]["scalar"])
        add(
            "Clip and mean over 10,000 clients", small["fedra"]["clip"], "TFF", small["tff"]["clip"]
        )
    if remote := others.get("remote"):
        add(
            f"A small call to a worker, in {remote['round_trips']} round trip",
            remote["call"],
            "a bare unary echo",
            remote["echo"],
        )
        add("256 MB to a worker", remote["tensor"], "a bare stream", remote["stream"])
    if imports := others.get("imports"):
        add("`import fedra`", imports["fedra"], "`import numpy`", imports["numpy"])
        add("A new worker's first answer", imports["worker"], "`import numpy`", imports["numpy"])
    return rows


def _growth(growth):
    if growth:
        yield [
            ["Clients", "Time", "For each", "Memory beyond the input"],
            *(
                [
                    f"{int(n):,}",
                    _time(f["seconds"]),
                    _time(f["seconds"] / int(n)),
                    f"{f['extra_bytes'] / 1e6:.0f} MB",
                ]
                for n, f in growth["clients"].items()
            ),
        ]
        yield [
            ["Equations", "Tracing", "Planning", "Saving"],
            *([f"{int(n):,}", *map(_time, f.values())] for n, f in growth["equations"].items()),
        ]


def _data(data):
    if not data:
        return
    run = data["beyond_memory"]
    sizes = [f"{run[key] / 1e6:,.0f} MB" for key in ("data", "allowed", "peak")]
    yield [
        ["Data on disk", "Memory allowed", "Memory used", "A round"],
        [*sizes, _time(run["round"])],
    ]
    rows = [
        [name, _time(ours), f"{ours / alone:.2f}x"]
        for name, (ours, alone) in data["few_rows"].items()
    ]
    yield [["A sum of five rows of 268 MB", "Time", "Against a dataset of those rows"], *rows]


def _sizes(cases):
    if not cases:
        return
    peaks = [["Weights", "Shards at a worker", "Driver's peak", "Worker's peak"]]
    for run in cases["memory"]:
        sizes = (f"{size:,}" for size in run["sizes"])
        peaks.append([*sizes, f"{run['driver']:.1f}x", f"{run['worker']:.1f}x"])
    yield peaks
    yield _round_costs("Frozen base, in MB", cases["frozen_base"], ["sent", "saved"])
    yield _round_costs("Clients that have a state", cases["client_state"], ["saved"])


def _round_costs(heading, runs, amounts):
    rows = [[heading, "A round", "Against the first row", *map(str.capitalize, amounts)]]
    for run in runs:
        times = _time(run["round"]), f"{run['round'] / runs[0]['round']:.2f}x"
        sizes = (f"{run[amount] / 1e6:.2f} MB" for amount in amounts)
        rows.append([f"{run['sizes'][0]:,}", *times, *sizes])
    return rows


def _secure(means):
    rows = [[name, _time(f["round"]), f"{f['accuracy']:.4f}"] for name, f in means.items()]
    return [["Mean", "A round", "Accuracy"], *rows]


def _backends(backends):
    def cell(figures):
        return f"{_time(figures['warm'])} ({_time(figures['first'])})" if figures else "no"

    rows = [[f"`{name}`", *map(cell, models.values())] for name, models in backends.items()]
    return [["A warm call (the first)", *next(iter(backends.values()), ())], *rows]


def _on_gpu(workloads):
    rows = [["On a GPU", "System", "A round", "Building and the first round"]]
    for workload, runs in workloads.items():
        rows += ([workload, name, _time(f["round"]), _time(f["first"])] for name, f in runs.items())
    return rows


def _actors(job, runs):
    rows = [[f"Actors ({job})", "Round", "Driver's CPU", "Values out", "Values in", "Messages"]]
    for count, figures in runs.items():
        times = (_time(figures[key]) for key in ("round", "cpu"))
        sizes = (f"{figures[key] / 1e3:,.0f} kB" for key in ("sent", "received", "messages"))
        rows.append([count if int(count) else "None: in process", *times, *sizes])
    return rows


def _time(seconds):
    unit, scale = next(
        (unit, scale) for unit, scale in (("s", 1), ("ms", 1e-3), ("µs", 0)) if seconds >= scale
    )
    return f"{seconds / (scale or 1e-6):.3g} {unit}"


def _table(rows):
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])
