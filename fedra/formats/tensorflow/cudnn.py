"""cuDNN's recurrent ops, rewritten in ordinary ops wherever a leaf runs: driver or worker.

Keras traces an LSTM or a GRU with cuDNN's ops whenever it sees a GPU. They have no kernel for a
CPU, so the leaf would run nowhere else. These functions take the same inputs and give the same
outputs, for one layer in one direction, which is all that Keras asks for.
"""

from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

Tensors = list[tf.Tensor]

_GATES = {b"lstm": 4, b"gru": 3}


def is_portable(node: Any) -> bool:
    """Whether a `NodeDef` is one of cuDNN's ops, with settings that this module can replace."""

    def setting(name: str, kind: str, default: Any) -> Any:
        return getattr(node.attr[name], kind) if name in node.attr else default

    return (
        node.op in _FORMS
        and setting("rnn_mode", "s", b"lstm") in _GATES
        and setting("input_mode", "s", b"linear_input") == b"linear_input"
        and setting("direction", "s", b"unidirectional") == b"unidirectional"
        and not setting("dropout", "f", 0)
        and not setting("num_proj", "i", 0)
    )


def portable_form(node: Any) -> tuple[Callable[..., Tensors], dict[str, Hashable]]:
    """A function that replaces the node, and the keywords to pass it after the node's inputs.

    The function may return more outputs than the node has.
    """
    settings = {
        "gates": _GATES[node.attr["rnn_mode"].s if "rnn_mode" in node.attr else b"lstm"],
        "time_major": "time_major" not in node.attr or node.attr["time_major"].b,
        "has_lengths": node.op.endswith("V3"),
    }
    return _FORMS[node.op], settings


def _forward(*inputs: tf.Tensor, has_lengths: bool, **settings: Any) -> Tensors:
    """The forward op. Its last two outputs are cuDNN's reserve space, which is empty here."""
    outputs = _layer(*inputs[: 5 if has_lengths else 4], **settings)
    return [*outputs, tf.zeros([0], inputs[0].dtype), tf.zeros([0], tf.int8)]


def _backward(*inputs: tf.Tensor, has_lengths: bool, **settings: Any) -> Tensors:
    """The gradient op. It takes the forward op's inputs, its three outputs and their gradients."""
    count = 5 if has_lengths else 4
    outputs = _layer(*inputs[:count], **settings)
    gradients = list(inputs[count + 3 : count + 6])
    return tf.gradients(outputs, list(inputs[:4]), gradients, unconnected_gradients="zero")


def _layer(
    sequences: tf.Tensor,
    first_hidden: tf.Tensor,
    first_cell: tf.Tensor,
    parameters: tf.Tensor,
    lengths: tf.Tensor | None = None,
    *,
    gates: int,
    time_major: bool,
) -> Tensors:
    """The output at each step, and the last hidden state and cell state. A GRU has no cell."""
    is_lstm = gates == _GATES[b"lstm"]
    sequences = tf.ensure_shape(sequences, [None] * 3)
    sequences = sequences if time_major else tf.transpose(sequences, [1, 0, 2])
    steps, batch, features = tf.unstack(tf.shape(sequences))
    units = tf.shape(first_hidden)[-1]
    width = gates * units
    sizes = tf.stack([width * features, width * units, width, width])
    kernel, recurrent, bias, recurrent_bias = tf.split(tf.reshape(parameters, [-1]), sizes, num=4)
    kernel, recurrent = tf.reshape(kernel, [width, features]), tf.reshape(recurrent, [width, units])
    projected = tf.matmul(sequences, kernel, transpose_b=True) + bias
    is_present = tf.sequence_mask(tf.fill([batch], steps) if lengths is None else lengths, steps)
    is_present = tf.transpose(tf.reshape(is_present, [batch, steps, 1]), [1, 0, 2])

    def advance(state: Tensors, step: Tensors) -> Tensors:
        from_input, is_present = step
        from_state = tf.matmul(state[0], recurrent, transpose_b=True) + recurrent_bias
        following = (_lstm_step if is_lstm else _gru_step)(from_input, from_state, state[-1])
        return [tf.where(is_present, new, old) for new, old in zip(following, state, strict=True)]

    first = [first_hidden, first_cell] if is_lstm else [first_hidden]
    start = [tf.reshape(each, [batch, units]) for each in first]
    states = tf.scan(advance, [projected, is_present], start)
    outputs = tf.where(is_present, states[0], tf.zeros_like(states[0]))
    last = [tf.reshape(each[-1], tf.shape(first_hidden)) for each in states]
    return [
        outputs if time_major else tf.transpose(outputs, [1, 0, 2]),
        last[0],
        last[1] if is_lstm else tf.zeros([], sequences.dtype),
    ]


def _lstm_step(from_input: tf.Tensor, from_state: tf.Tensor, cell: tf.Tensor) -> Tensors:
    input_gate, forget_gate, candidate, output_gate = tf.split(from_input + from_state, 4, 1)
    cell = tf.sigmoid(forget_gate) * cell + tf.sigmoid(input_gate) * tf.tanh(candidate)
    return [tf.sigmoid(output_gate) * tf.tanh(cell), cell]


def _gru_step(from_input: tf.Tensor, from_state: tf.Tensor, hidden: tf.Tensor) -> Tensors:
    inputs, states = tf.split(from_input, 3, 1), tf.split(from_state, 3, 1)
    reset, update = tf.sigmoid(inputs[0] + states[0]), tf.sigmoid(inputs[1] + states[1])
    return [update * hidden + (1 - update) * tf.tanh(inputs[2] + reset * states[2])]


_FORMS = {
    **dict.fromkeys(["CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"], _forward),
    **dict.fromkeys(["CudnnRNNBackprop", "CudnnRNNBackpropV2", "CudnnRNNBackpropV3"], _backward),
}
