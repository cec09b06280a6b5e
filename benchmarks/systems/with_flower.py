"""Flower's simulation on Ray. A node stands for a seat in the cohort, so that few are needed."""

import functools

from flwr import app, clientapp, serverapp, simulation
from flwr.serverapp.strategy import FedAvg

from benchmarks.workloads import LEARNING_RATE


@functools.cache
def _in_each_actor(workload):
    """The data, and a local epoch as one graph."""
    import keras
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    model, size = workload.keras_model(keras), workload.batch_size
    specs = [tf.TensorSpec(weight.shape) for weight in model.weights]

    @tf.function(
        input_signature=[specs, tf.TensorSpec([None, 784]), tf.TensorSpec([None], "int32")]
    )
    def epoch(weights, pixels, labels):
        for first in tf.range(tf.size(labels), delta=size):
            x, y = pixels[first : first + size], labels[first : first + size]
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                y, model.stateless_call(weights, [], x)[0]
            )
            steps = tf.gradients(tf.reduce_mean(losses) * LEARNING_RATE, weights)
            weights = tf.nest.map_structure(tf.subtract, weights, steps)
        return weights

    return workload.clients(), epoch


def _at_client(workload, message, context):
    clients, epoch = _in_each_actor(workload)
    cohort = workload.cohort(message.content["config"]["server-round"] - 1)
    pixels, labels = clients[cohort[int(context.node_config["partition-id"])]]
    trained = epoch(message.content["arrays"].to_numpy_ndarrays(), pixels, labels)
    arrays = app.ArrayRecord([weight.numpy() for weight in trained])
    metrics = app.MetricRecord({"num-examples": len(labels)})
    return app.Message(app.RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def train(workload, stopwatch):
    server, client, results = serverapp.ServerApp(), clientapp.ClientApp(), []
    client.train()(functools.partial(_at_client, workload))

    @server.main()
    def run(grid, _):
        strategy = FedAvg(
            fraction_evaluate=0,
            min_train_nodes=workload.cohort_size,
            min_available_nodes=workload.cohort_size,
        )
        start = app.ArrayRecord(workload.initial_weights())
        results.append(
            strategy.start(
                grid,
                start,
                workload.rounds,
                evaluate_fn=lambda round_, _: stopwatch.lap() if round_ else None,
            )
        )

    ray = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    stopwatch.start()
    simulation.run_simulation(
        server,
        client,
        workload.cohort_size,
        backend_config={"client_resources": {"num_cpus": 1, "num_gpus": 0}, "init_args": ray},
    )
    return results[0].arrays.to_numpy_ndarrays()
