import fedjax
import jax
import optax

# FedJAX's last release uses a name that JAX has since dropped.
jax.tree_map = jax.tree.map


def _loss(weights, batch, _):
    if batch["x"].dtype == "int32":
        table, *weights = weights
        x = table[batch["x"]]
    else:
        x = batch["x"].reshape(-1, 28, 28, 1)
    *hidden, (last_kernel, last_bias) = zip(weights[::2], weights[1::2], strict=True)
    for kernel, bias in hidden:
        if kernel.ndim == 2:
            x = jax.nn.relu(x.reshape(len(x), -1) @ kernel + bias)
            continue
        layout, window = ("NHWC", "HWIO", "NHWC"), (1, 2, 2, 1)
        x = jax.nn.relu(
            jax.lax.conv_general_dilated(x, kernel, (1, 1), "VALID", None, None, layout) + bias
        )
        x = jax.lax.reduce_window(x, -float("inf"), jax.lax.max, window, window, "VALID")
    logits = x.reshape(len(x), -1) @ last_kernel + last_bias
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()


def train(workload, stopwatch):
    clients = [fedjax.ClientDataset({"x": x, "y": y}) for x, y in workload.clients()]
    stopwatch.start()
    algorithm = fedjax.algorithms.fed_avg.federated_averaging(
        grad_fn=jax.jit(jax.grad(_loss)),
        client_optimizer=fedjax.optimizers.sgd(workload.learning_rate),
        server_optimizer=fedjax.optimizers.sgd(1.0),
        client_batch_hparams=fedjax.ShuffleRepeatBatchHParams(workload.batch_size, seed=0),
    )
    state, key = algorithm.init(jax.device_put(workload.initial_weights())), jax.random.PRNGKey(0)
    for round_ in range(workload.rounds):
        cohort = [(id_, clients[id_], key) for id_ in workload.cohort(round_).tolist()]
        state = algorithm.apply(state, cohort)[0]
        jax.block_until_ready(state.params)
        stopwatch.lap()
    return state.params
