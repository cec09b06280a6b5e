"""Random graphs, each with a NumPy version of itself that gives the expected values."""

import attrs
import numpy as np
import tensorflow as tf

import fedra as fd

TYPE = "float32[?,4]"
MATRIX = (np.arange(16, dtype=np.float32).reshape(4, 4) - 7) / 20

# The number of inputs, and the op in TensorFlow and in NumPy. None makes values grow fast.
OPS = {
    "AddV2": (2, tf.add, np.add),
    "Sub": (2, tf.subtract, np.subtract),
    "Maximum": (2, tf.maximum, np.maximum),
    "Tanh": (1, tf.tanh, np.tanh),
    "Sin": (1, tf.sin, np.sin),
    "Atan": (1, tf.atan, np.arctan),
    "Asinh": (1, tf.asinh, np.arcsinh),
    "Identity": (1, tf.identity, lambda x: x),
    "MatMul": (1, lambda x, name: tf.matmul(x, MATRIX, name=name), lambda x: x @ MATRIX),
}


@attrs.frozen
class RandomGraph:
    """Values 0 and 1 are the inputs. Value `n` from 2 up comes from the node `v<n>`."""

    steps: dict[int, tuple[str, list[int], list[int]]]
    results: list[int]

    @classmethod
    def of_seed(cls, seed, size=14):
        random, steps = np.random.default_rng(seed), {}
        for number in range(2, size):
            op = random.choice(list(OPS))
            reads = random.integers(max(0, number - 5), number, OPS[op][0]).tolist()
            waits = [n for n in range(2, number) if random.random() < 0.1]
            steps[number] = (str(op), reads, waits)
        read = {n for _, reads, _ in steps.values() for n in reads}
        return cls(steps, [*(n for n in steps if n not in read), int(random.integers(size))])

    def computation(self):
        def random_graph(*inputs):
            values = list(inputs)
            for number, (op, reads, waits) in self.steps.items():
                with tf.control_dependencies([values[n].op for n in waits]):
                    values.append(OPS[op][1](*(values[n] for n in reads), name=f"v{number}"))
            return [values[n] for n in self.results]

        return fd.tf_computation(tf.autograph.experimental.do_not_convert(random_graph), TYPE, TYPE)

    def values(self, given):
        """All that can be worked out from some values, by number."""
        values = dict(given)
        for number, (op, reads, _) in self.steps.items():
            if number not in values and all(n in values for n in reads):
                values[number] = OPS[op][2](*(values[n] for n in reads))
        return values


def name_of(number):
    return f"v{number}" if number > 1 else f"fedra_input_{number}"


def rows(seed):
    return np.random.default_rng(seed).normal(size=(3, 4)).astype(np.float32)
