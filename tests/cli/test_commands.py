import stat

import pytest
import tensorflow as tf

import fedra as fd
from tests.support.workers import free_address, run_command


def test_inspect_shows_the_program_and_what_it_sends_out(tmp_path):
    @fd.federated_computation("{float32}@CLIENTS", "float32@SERVER")
    def scaled(values, factor):
        own = fd.federated_map(
            fd.tf_computation(lambda v, f: (tf.print(v), v * f)[1]),
            (values, fd.federated_broadcast(factor)),
        )
        return fd.federated_sum(own), own

    fd.save(scaled, tmp_path / "file")
    shown = run_command("inspect", tmp_path / "file").output
    assert shown.startswith(f"scaled: {scaled.type_signature}\ndigest {scaled.definition.digest}\n")
    for part in (
        repr(scaled),
        "PrintV2",
        "driver chooses as <float32>",
        "for federated_sum (sums)",
        "each client's id and <float32>",
        "--release sums,per-client",
    ):
        assert part in shown


def test_inspect_shows_array_code_as_formulas(tmp_path):
    @fd.array_computation("float32[3]", "float32")
    def energy(values, centre):
        gaps = values - centre
        return values.__array_namespace__().sum(gaps * gaps) / 2, -gaps

    fd.save(fd.federated_computation(lambda x: energy(x, 1.0), "float32[3]"), tmp_path / "file")
    heading, _, rest = run_command("inspect", tmp_path / "file").output.partition(" computes\n")
    assert heading.splitlines()[-1].startswith("energy")
    assert rest.splitlines()[:4] == [
        "  t0 = x0 - x1",
        "  y0 = sum(t0 * t0, axes=(0,)) / 2.",
        "  y1 = -t0",
        "",
    ]


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (fd.to_type("int8*"), "type int8*"),
        (1.5, "value of float32, 4 bytes"),
        (fd.ClientState(1), "client state of {int32}@CLIENTS"),
    ],
)
def test_inspect_shows_other_things(tmp_path, stored, shown):
    fd.save(stored, tmp_path / "file")
    assert run_command("inspect", tmp_path / "file").output == f"{shown}\n"


def test_data_shows_what_would_be_served(tmp_path):
    (tmp_path / "site.csv").write_text("ward;bmi;note\n1;20,5;[red]\x1b\n1;;b\n2;31,5;b\n")
    shown = run_command("data", tmp_path / "site.csv", "--client-column=ward", "--decimal=,").output
    assert [" ".join(line.split()) for line in shown.splitlines()] == [
        "3 rows at 2 clients, with 1 to 2 each",
        "",
        "column type missing values",
        "ward int64 0 1 to 2",
        "bmi float64 1 20.5 to 31.5",
        r"note str 0 '[red]\x1b', 'b'",
    ]


def test_certs_adds_parties_and_overwrites_nothing(tmp_path):
    assert run_command("certs", tmp_path, "--driver=hub").exit_code == 0
    assert run_command("certs", tmp_path, "--worker=east").exit_code == 0
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    assert len({before[tmp_path / name / "ca.crt"] for name in ("authority", "hub", "east")}) == 1
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*/*.key")} == {0o600}
    assert "exists already" in run_command("certs", tmp_path, "--worker=new", "--worker=hub").output
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*/*")}


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["worker", "--listen=0.0.0.0:0"], "--insecure"),
        (["worker", "--listen=7001"], "HOST:PORT"),
        (["worker", "--listen=127.0.0.1:0", "--connect=127.0.0.1:1"], "either"),
        (["worker", "--any-driver"], "listens with --credentials"),
        (["worker", "--any-driver", "--credentials=.", "--connect=127.0.0.1:1"], "listens with"),
        (["compile", __file__, "-o", "m.tflite", "--credentials=."], "needs --held"),
        (["worker", "--data=site.csv"], "NAME=FILE"),
        (["worker", "--release=everything"], "sums, extremes, custom, per-client, all"),
        (["worker", "--max-memory=lots"], "4GiB"),
        (["worker", "--name=St Mary"], "st-marys"),
        (["worker", "--approve", __file__], "not written by fedra"),
        (["worker", "--credentials=."], "fedra certs"),
        (["certs", "keys", "--worker=../up"], "cannot name"),
        (["inspect", __file__], "not written by fedra"),
        (["status", free_address()], "Cannot reach"),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0],
)
def test_mistakes_get_a_message_and_no_traceback(arguments, complaint):
    result = run_command(*arguments)
    assert result.exit_code
    assert complaint in result.output
