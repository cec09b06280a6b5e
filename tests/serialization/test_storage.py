import os
import random
import struct

import pytest
import tensorflow as tf
from google.protobuf.message import DecodeError

import fedra as fd
from fedra.errors import FormatError
from fedra.serialization import container
from fedra.serialization import stored_pb2 as pb
from fedra.serialization.buffers import Buffers
from tests.support.computations import total, total_of_rows
from tests.support.workers import run_python


def test_a_saved_computation_runs_without_its_source(tmp_path):
    fd.save(total_of_rows, tmp_path / "saved")
    script = "import fedra; print(fedra.load('saved')([[1, 2], [3]]))"
    assert run_python(script, cwd=tmp_path) == "6"


def test_a_round_trip_keeps_the_type_the_listing_and_the_bytes():
    loaded = fd.loads(fd.dumps(total_of_rows))
    assert loaded.type_signature.is_equivalent_to(total_of_rows.type_signature)
    assert repr(loaded) == repr(total_of_rows)
    assert fd.dumps(loaded) == fd.dumps(total_of_rows)


def test_a_computation_is_reconciled_with_a_given_type():
    double = fd.tf_computation(lambda x: x * 2)
    assert fd.loads(fd.dumps(double, "(int8[2] -> int8[?])"))([1, 2]).tolist() == [2, 4]
    with pytest.raises(TypeError, match="wrong type"):
        fd.dumps(double, "(int8 -> float32)")


def test_a_failed_save_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    fd.save(1, tmp_path / "file")

    def fail(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        fd.save(2, tmp_path / "file")
    assert [fd.load(path) for path in tmp_path.iterdir()] == [1]


def test_every_truncation_and_every_changed_byte_is_noticed():
    data = fd.dumps(total)
    for position in range(len(data)):
        with pytest.raises(FormatError, match=r"truncated|empty"):
            fd.loads(data[:position])
        with pytest.raises(FormatError):
            fd.loads(data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :])


def test_a_newer_format_says_to_upgrade(tmp_path):
    data = fd.dumps(1)
    (tmp_path / "new").write_bytes(data[:8] + struct.pack("<I", 2) + data[12:])
    with pytest.raises(FormatError, match=r"new\. It has format 2.*Upgrade"):
        fd.load(tmp_path / "new")


def test_another_kind_of_file_is_named_as_such():
    with pytest.raises(FormatError, match="not written by fedra"):
        fd.loads(b"age,bmi\n1,2\n")


def _sealed(document, items=()):
    return b"".join(container.wrap(document, Buffers(items)))


def test_a_type_nested_too_deeply_is_refused():
    nodes = [pb.TypeNode(tensor=pb.TypeNode.Tensor(dtype="int32"))]
    nodes += [pb.TypeNode(struct=pb.Names(names=[""]))] * 100_000
    with pytest.raises(FormatError, match="nested at most"):
        fd.loads(_sealed(pb.Document(type=pb.Type(nodes=nodes))))


def test_a_program_nested_too_deeply_is_refused():
    document, _ = container.unwrap(fd.dumps(total))
    functions = document.computation.definition.functions
    for number in range(5000):
        functions.append(functions[0])
        functions[-1].program.equations.add(operator="function", function=number)
    with pytest.raises(FormatError, match="nested at most"):
        fd.loads(_sealed(document))


def test_damage_behind_a_valid_checksum_gives_a_format_error_or_a_well_typed_result():
    value = fd.dumps([[{"s": "ab", "x": [[1]]}]], "{<s=str,x=int8[...]>*}@CLIENTS")
    program = fd.federated_computation(
        lambda x: fd.federated_map(lambda v: tf.abs(v) + 1, x) * 2, "{int32}@CLIENTS"
    )
    chance, refused = random.Random(0), 0
    for original in [value, fd.dumps(program)] * 1000:
        document, buffers = container.unwrap(original)
        pieces = [bytearray(piece) for piece in (*buffers.items, document.SerializeToString())]
        piece = chance.choice([*pieces, pieces[-1], pieces[-1]])
        piece[chance.randrange(len(piece))] = chance.choice(
            [0, 1, 2, 127, 255, chance.randrange(256)]
        )
        try:
            document = pb.Document.FromString(bytes(pieces.pop()))
        except DecodeError:
            continue
        try:
            fd.loads(_sealed(document, map(bytes, pieces)))
        except FormatError:
            refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("mistake", "fix"),
    [
        (lambda: fd.save("x.fedra", [1]), "what to store first"),
        (lambda: fd.load(fd.dumps(1)), "use loads"),
        (lambda: fd.loads("x.fedra"), "use load"),
    ],
)
def test_a_path_in_the_wrong_place_is_explained(mistake, fix):
    with pytest.raises(TypeError, match=fix):
        mistake()
