"""What `load_tff` cannot read, it names."""

import contextlib
import random
from pathlib import Path

import pytest
import tensorflow as tf

import fedra as fd
from fedra.compat.saved import evaluation
from fedra.errors import FormatError
from fedra.serialization import tff_pb2 as pb

SAVED = Path(__file__).with_name("saved")


def type_of(**kind):
    return pb.Type(**kind).SerializeToString()


def expression(type_=None, **kind):
    return pb.Expression(type=type_, **kind).SerializeToString()


INT = type_of(tensor={"dtype": 3})
INT_TO_INT = type_of(function={"parameter": INT, "result": INT})
X = expression(INT, reference={"text": "x"})


def function(body, type_=INT_TO_INT):
    return expression(type_, function={"parameter": "x", "body": body})


def call(callee, argument):
    return expression(INT, call={"function": callee, "argument": argument})


def block(result, **values):
    fields = [{"name": name, "value": value} for name, value in values.items()]
    return expression(INT, block={"locals": fields, "result": result})


def taking(parameter):
    return function(X, type_of(function={"parameter": parameter, "result": parameter}))


def nested(depth, wrap, innermost):
    for _ in range(depth):
        innermost = wrap(innermost)
    return innermost


def graph_of(build, result=INT):
    with tf.Graph().as_default() as graph:
        binding = pb.Graph.Binding(tensor={"text": build().name}).SerializeToString()
    packed = {"type_url": "tensorflow.GraphDef", "value": graph.as_graph_def().SerializeToString()}
    return expression(
        type_of(function={"result": result}), graph={"graph": packed, "result": binding}
    )


def literal(**array):
    return function(expression(INT, literal={"array": array}))


ADD_ONE = (SAVED / "add_one.pb").read_bytes()
MARS = {"member": INT, "place": {"placement": {"text": "mars"}}}
UNREADABLE = {
    "It is empty": b"",
    "no protocol buffer": b"%PDF-1.7\n\xe2\xe3\xcf\xd3",
    "Fedra saved it.*Use fedra.load": fd.dumps(1),
    "ends too soon": ADD_ONE[:-20],
    "holds a value of int32": X,
    "Data node of int32": function(expression(INT, data=b"")),
    "intrinsic 'federated_collect'": expression(
        INT_TO_INT, intrinsic={"text": "federated_collect"}
    ),
    "abstract type 'T'": taking(type_of(abstract={"text": "T"})),
    "placement 'mars'": taking(type_of(federated=MARS)),
    "no dtype number 12": taking(type_of(tensor={"dtype": 12})),
    r"\[-5\] is not a shape": taking(type_of(tensor={"dtype": 3, "dims": [-5]})),
    "'a,b' cannot name a field": taking(
        type_of(struct={"fields": [{"name": "a,b", "value": INT}]})
    ),
    "type nested over 64 deep": taking(
        nested(500, lambda inner: type_of(struct={"fields": [{"value": inner}]}), INT)
    ),
    "uses 'y' without defining it": function(expression(INT, reference={"text": "y"})),
    "selects an element 2": function(expression(INT, selection={"source": X, "index": 2})),
    "a call does not fit its function": function(call(X, X)),
    "CLIENTS as a value": function(expression(INT, placement={"text": "clients"})),
    "of a kind that TFF 0.87 does not have": function(expression(INT)),
    "nested too deeply": function(nested(5000, block, X)),
    r"shape \[3\] has 2 entries": literal(
        dtype=3, shape={"dims": [3]}, of_int32={"values": [1, 2]}
    ),
    "entries are not int32": literal(dtype=3, raw=b"\x01\x02\x03"),
    "entries are not int8": literal(dtype=6, of_int8={"values": [300]}),
    "(?s)wrong type.*expected: int32.*actual:   bool": function(
        expression(type_of(tensor={"dtype": 10}), literal={"array": {"dtype": 10, "raw": b"\x01"}})
    ),
    "(?s)cannot import the graph.*NoSuc": ADD_ONE.replace(b"AddV2", b"NoSuc"),
    "in place of a tensorflow.GraphDef": ADD_ONE.replace(b"GraphDef", b"ModelDef"),
    r"a graph gives float32\(\) for int32": graph_of(lambda: tf.constant(1.0)),
    "the op EagerPyFunc": graph_of(lambda: tf.py_function(lambda: 1, [], tf.int32)),
    "the op FIFOQueueV2": graph_of(lambda: tf.queue.FIFOQueue(1, tf.int32).size()),
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_the_error_names_the_cause(cause):
    with pytest.raises(FormatError, match=cause):
        fd.load_tff(UNREADABLE[cause])


def test_the_error_names_the_file(tmp_path):
    (tmp_path / "model.pb").write_text("weights: 1, 2, 3")
    with pytest.raises(FormatError, match=r"Cannot load .*model\.pb\. It is damaged, or is not"):
        fd.load_tff(tmp_path / "model.pb")
    with pytest.raises(FormatError, match="It is a folder"):
        fd.load_tff(tmp_path)
    with pytest.raises(FileNotFoundError):
        fd.load_tff(tmp_path / "absent.pb")
    with pytest.raises(TypeError, match="pass its SerializeToString"):
        fd.load_tff(pb.Expression())


def test_nesting_that_protobuf_would_refuse_is_read():
    assert fd.load_tff(function(nested(200, lambda inner: block(inner, x=X), X)))(7) == 7


def test_a_file_that_grows_exponentially_is_refused(monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_STEPS", 1000)
    f = expression(INT_TO_INT, reference={"text": "f"})
    doubling = nested(40, lambda inner: block(inner, f=function(call(f, call(f, X)))), call(f, X))
    with pytest.raises(FormatError, match="over 1,000 steps"):
        fd.load_tff(function(block(doubling, f=function(X))))


@pytest.mark.filterwarnings("ignore:The graph does not show")
@pytest.mark.parametrize("name", ["federated_select", "dataset_reduce", "raw_literals"])
def test_damage_gives_no_other_error(name):
    data, generator = (SAVED / f"{name}.pb").read_bytes(), random.Random(0)
    for length in range(0, len(data), 17):
        with pytest.raises(FormatError):
            fd.load_tff(data[:length])
    for _ in range(150):
        changed = bytearray(data)
        changed[generator.randrange(len(data))] = generator.randrange(256)
        with contextlib.suppress(FormatError):  # The format has no checksum.
            assert isinstance(fd.load_tff(changed), fd.Computation)
