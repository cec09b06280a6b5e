"""FedPer (Arivazhagan et al., 2019): clients share a model's base, and keep heads of their own."""

import setting

import fedra as fd


def algorithm(model, head="head", learning_rate=0.1):
    return fd.learning.fed_avg(model, client_optimizer=fd.learning.sgd(learning_rate), local=head)


def with_own_labels(client, x, y):
    """Each client numbers the digits in its own way, which no shared head could follow."""
    return x, (y + client) % 10


if __name__ == "__main__":
    process = algorithm(setting.model())
    state = setting.run(process, setting.clients(change=with_own_labels))
    personal = setting.network()
    personal.load_state_dict(process.weights(state, client=3))
