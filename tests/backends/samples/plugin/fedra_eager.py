"""A backend from outside Fedra. It runs TensorFlow leaves as `tf.function`s."""

import dataclasses
import os
import time

import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Eager:
    """Each option names a leaf to go wrong on, for the tests of probing."""

    name = "eager"

    aborts_on: str = ""
    hangs_on: str = ""
    errs_on: str = ""

    def why_not(self, leaf):
        return None if leaf.format == "tensorflow.graph/1" else "it reads only TensorFlow graphs"

    def compile(self, leaf):
        graph = tf.compat.v1.GraphDef.FromString(leaf.payload)
        outputs = [f"fedra_output_{n}:0" for n in range(len(leaf.type_signature.result.atoms))]

        @tf.function(autograph=False)
        def function(*tensors):
            inputs = {f"fedra_input_{n}:0": tensor for n, tensor in enumerate(tensors)}
            return tf.graph_util.import_graph_def(graph, inputs, outputs)

        def run(arguments, cancellation):
            if leaf.name == self.aborts_on:
                os.abort()
            while leaf.name == self.hangs_on:
                time.sleep(1)
            results = [np.asarray(tensor) for tensor in function(*map(tf.constant, arguments))]
            return [result + 1 for result in results] if leaf.name == self.errs_on else results

        return run
