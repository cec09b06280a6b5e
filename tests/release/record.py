"""Wrote `data`, with the release's own code. What is there must never be written again.

It fills in only the parts that are missing, and runs only on a checkout of the release:

    PYTHONPATH=CHECKOUT:. python -P -m tests.release.record
"""

import contextlib
import importlib
import io
import json
import pkgutil
import re
import runpy
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from google.protobuf import descriptor_pb2

import fedra as fd
from fedra.runtime import certificates
from fedra.serialization import stored_pb2, worker_pb2
from tests.release import experiments, programs, sites, wire
from tests.release.stored import COMMIT, DATA, summary_of
from tests.support.stages import describe_stages
from tests.support.workers import Worker

CHECKOUT = Path(fd.__file__).parents[1]
CENTURY = 36500
MEMBERS_ON_OTHER_PAGES = {
    *("dtype", "shape", "element", "elements", "member", "placement", "all_equal", "parameter"),
    *("result", "type_signature", "why_unavailable"),
    # These are spellings of TensorFlow Federated's.
    *("compact_representation", "formatted_representation", "is_identical_to", "python_container"),
    *("check_assignable_from", "check_equivalent_to", "check_identical_to", "children", "label"),
    *("initialize", "next", "state_type", "is_weighted", "map", "report", "state", "measurements"),
}


def record_programs(folder):
    files, plans = {}, {}
    for name, program, arguments in programs.calls():
        signature = program.type_signature
        types = signature.parameter.children if len(arguments) > 1 else [signature.parameter]
        stored = files[f"{name}/program.fedra"] = fd.dumps(program)
        given = files[f"{name}/arguments.fedra"] = fd.dumps(arguments, fd.StructType(types))
        result = fd.loads(stored)(*fd.loads(given))
        files[f"{name}/result.fedra"] = fd.dumps(result, signature.result)
        identity = {"digest": program.definition.digest, "type": str(signature)}
        plans[name] = identity | describe_stages(program)
    write_json(folder / "plans.json", plans)
    # The programs have much in common, so together they compress well.
    with tarfile.open(folder / "files.tar.xz", "w:xz") as archive:
        for path, content in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def record_checkpoints(folder):
    makers = experiments.ALGORITHMS | {"secret_draws": experiments.private_with_secret_draws}
    for name, make in makers.items():
        process = make()
        stopped = experiments.train(process, experiments.clients(), 2, folder / name)
        with scratch_copy(folder / name) as copy:
            resumed = experiments.train(process, experiments.clients(), 5, copy)
        runs = {"stopped": summary_of(process, stopped), "resumed": summary_of(process, resumed)}
        write_json(folder / name / "expected.json", runs)


def record_sites(folder):
    sites.write_files(folder / "files")
    process = experiments.scaffold()
    for kind, datasets in sites.DATASETS.items():
        with sites.connected(kind, folder / "files", folder / kind):
            for dataset in datasets:
                run = folder / kind / dataset
                experiments.train(process, experiments.examples(dataset), 2, run)
                seen = fd.ClientState(100)
                for _ in range(2):
                    seen = experiments.count_rows(experiments.outcomes(dataset), seen.updated_by())
                fd.save(seen, run / "seen.fedra")
        for site in sites.SITES:
            leave_unused(folder / kind / site / "client-state.sqlite")
        with scratch_copy(folder / kind) as copy, sites.connected(kind, folder / "files", copy):
            for dataset in datasets:
                resumed = experiments.train(
                    process, experiments.examples(dataset), 5, copy / dataset
                )
                write_json(folder / kind / dataset / "expected.json", summary_of(process, resumed))


def leave_unused(database):
    """State that is not saved expires after a week. With this, tests see that from the start."""
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE versions SET used = max(0, used - 30 * 24 * 3600)")


def record_certificates(folder):
    """As `fedra certs` makes them, but beyond its limit of ten years."""
    with mock.patch.object(certificates, "_AUTHORITY_DAYS", CENTURY):
        certificates.create_authority(folder / "authority")
    for name, role in {"hub": "driver", "east": "worker", "west": "worker"}.items():
        certificates.issue(folder / "authority", folder / name, name, role, CENTURY)


def record_session(folder):
    descriptors = descriptor_pb2.FileDescriptorSet()
    for module in (stored_pb2, worker_pb2):
        module.DESCRIPTOR.CopyToProto(descriptors.file.add())
    (folder / "descriptors.pb").write_bytes(descriptors.SerializeToString())
    with Worker("--name=west", *sites.serving(DATA / "sites" / "files", "west")) as worker:
        (folder / "status.pb").write_bytes(wire.status_at(worker.address))
        with (
            wire.recording(worker.address, folder / "frames.zip") as address,
            fd.connect([address]),
        ):
            drive_the_session()


def drive_the_session():
    """Uses each operation and each kind of view, except the steps of a secure sum."""
    echo = fd.federated_computation(lambda x: fd.federated_map(lambda own: own, x))
    outcomes = experiments.outcomes("text_ids")
    programs.standardize(programs.AGES)
    programs.look_up([[0, 3], [3, 3]], np.arange(8.0).reshape(4, 2))
    programs.product_of_squares([[1, 2], [3]])
    programs.score_words([["yes", "maybe"], ["no"]])
    fd.federated_computation(fd.federated_sum, "{int32}@CLIENTS")([1, 2])
    # This is too large for one frame, in both directions.
    echo.specialize("{int32[?]}@CLIENTS")([np.ones(2**18 + 1, np.int32)])
    echo(experiments.clients().sample(2, seed=1).shuffle(2).batch(2))

    programs.standardize(fd.held("integer_ids").filter("y", ">", 0).select("y"))
    for seed in range(3):
        echo(outcomes.sample(1, seed=seed))
        echo(outcomes.sample(rate=0.5, seed=seed))
    echo(outcomes.subset(["west é12"]).shuffle(4).repeat(2).batch(4))
    labels = ["west é11", "west é12"]
    echo(fd.held("integer_ids").fill_missing(0).encode("label", labels).select("label"))
    with_seeds = fd.federated_computation(
        lambda _, seeds: seeds, "{float32[?]}@CLIENTS", "{int64[2]}@CLIENTS"
    )
    for dataset in sites.DATASETS["named"]:
        with_seeds(experiments.outcomes(dataset), fd.client_seeds((5, 1)))

    seen = fd.ClientState(100)
    for _ in range(3):
        seen = experiments.count_rows(outcomes, seen.updated_by())
    saved = fd.loads(fd.dumps(seen))
    experiments.count_rows(outcomes, saved)
    saved.release()
    experiments.train(experiments.scaffold(), experiments.examples("integer_ids"), 2)

    last = fd.federated_computation(lambda x: fd.federated_map(lambda own: tf.gather(own, 5), x))
    for failing in (outcomes, experiments.outcomes("absent")):
        with contextlib.suppress(fd.errors.ExecutionError, fd.errors.DataError):
            last(failing)


def record_surface(folder):
    """Leaves out the members and constructors that the release's manual does not promise."""
    surface = importlib.import_module("tests.release.surface").describe()
    given = runpy.run_path(CHECKOUT / "docs" / "build_api.py")["GIVEN"]
    for path, described in surface["names"].items():
        if "members" not in described:
            continue
        kind = pkgutil.resolve_name(path) if "abstract" in described else None
        promised = promised_members(kind) if kind else words_in_code(manual("data", "runtimes"))
        described["members"] = {n: m for n, m in described["members"].items() if n in promised}
        if kind in (fd.aggregators.Aggregator, fd.learning.Optimizer):
            continue  # Users subclass these, so a new abstract method would be a break too.
        is_abstract = described.pop("abstract", None) or getattr(kind, "_is_protocol", False)
        if is_abstract or kind in given or path == "fedra.compat.tff.Value":
            described.pop("parameters", None)
    for part, entries in surface.items():
        lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items()]
        (folder / f"{part}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def promised_members(kind):
    """What the API reference lists for a class, its bases and its protocol, and a few more."""
    names = {base.__name__ for base in kind.__mro__}
    names |= {"Executor"} if hasattr(kind, "create_call") else set()
    names |= {"Backend"} if hasattr(kind, "why_not") else set()
    entries = re.split(r"(?m)^### ", manual("api"))
    own = " ".join(entry for entry in entries if entry.split("`")[1] in names)
    return words_in_code(own) | MEMBERS_ON_OTHER_PAGES


def manual(*pages):
    return "\n".join((CHECKOUT / "docs" / f"{page}.md").read_text() for page in pages)


def words_in_code(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"(?s)```.*?```|`.*?`", text))))


@contextlib.contextmanager
def scratch_copy(folder):
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(shutil.copytree(folder, Path(scratch, "copy")))


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1) + "\n")


def main():
    def git(*arguments):
        return subprocess.check_output(["git", "-C", CHECKOUT, *arguments], text=True)

    if not git("rev-parse", "HEAD").startswith(COMMIT) or git("status", "--porcelain", "fedra"):
        raise SystemExit(f"{CHECKOUT} is not a clean checkout of {COMMIT}. Set PYTHONPATH to one.")
    parts = {
        "programs": record_programs,
        "checkpoints": record_checkpoints,
        "sites": record_sites,
        "certificates": record_certificates,
        "session": record_session,
        "surface": record_surface,  # It is last, since importing `tff` changes the core's types.
    }
    for name, record in parts.items():
        if not (DATA / name).exists():
            (DATA / name).mkdir(parents=True)
            try:
                record(DATA / name)
            except BaseException:
                shutil.rmtree(DATA / name)
                raise


if __name__ == "__main__":
    main()
