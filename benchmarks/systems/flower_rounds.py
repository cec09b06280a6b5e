"""Flower's simulation on Ray. A node stands for a seat in the cohort, so that few are needed."""

import functools

from flwr import app, clientapp, serverapp, simulation
from flwr.serverapp.strategy import FedAvg


@functools.cache
def _clients_of(workload):
    return workload.clients()


def _at_client(workload, epoch_of, message, context):
    cohort = workload.cohort(message.content["config"]["server-round"] - 1)
    inputs, labels = _clients_of(workload)[cohort[int(context.node_config["partition-id"])]]
    trained = epoch_of(workload)(message.content["arrays"].to_numpy_ndarrays(), inputs, labels)
    arrays = app.ArrayRecord(trained)
    metrics = app.MetricRecord({"num-examples": len(labels)})
    return app.Message(app.RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


def run(workload, stopwatch, weights, epoch_of):
    """`epoch_of(workload)` gives a function from weights, inputs and labels to new weights."""
    server, client, results = serverapp.ServerApp(), clientapp.ClientApp(), []
    client.train()(functools.partial(_at_client, workload, epoch_of))

    @server.main()
    def main(grid, _):
        strategy = FedAvg(
            fraction_evaluate=0,
            min_train_nodes=workload.cohort_size,
            min_available_nodes=workload.cohort_size,
        )
        start = app.ArrayRecord(weights)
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
