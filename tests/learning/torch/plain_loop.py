"""Federated averaging as a plain eager PyTorch loop, to compare Fedra with."""

import copy

import torch


def batches_of(rows, size):
    if isinstance(rows, torch.Tensor):
        return list(rows.split(size))
    if isinstance(rows, dict):
        return [
            dict(zip(rows, batch, strict=True)) for batch in batches_of(tuple(rows.values()), size)
        ]
    return list(zip(*(column.split(size) for column in rows), strict=True))


def count_rows(rows):
    return len(batches_of(rows, 1))


def plain_round(module, clients, batch_loss, make_optimizer, batch_size):
    """Changes the module to the clients' weighted mean. Gives the mean of the training losses."""
    states, total_loss = [], 0.0
    for rows in clients:
        local = copy.deepcopy(module)
        optimizer = make_optimizer([x for x in local.parameters() if x.requires_grad])
        for batch in batches_of(rows, batch_size):
            optimizer.zero_grad()
            loss = batch_loss(local, batch)
            loss.backward()
            optimizer.step()
            total_loss += loss.item() * count_rows(batch)
        states.append(local.state_dict())
    counts = list(map(count_rows, clients))
    means = {}
    for name, old in module.state_dict().items():
        mean = sum(n * state[name].double() for n, state in zip(counts, states, strict=True)) / sum(
            counts
        )
        means[name] = mean if old.is_floating_point() else mean.round()
    module.load_state_dict(means)
    return total_loss / sum(counts)


def plain_loss(module, clients, batch_loss, batch_size):
    local = copy.deepcopy(module).eval()
    batches = [batch for rows in clients for batch in batches_of(rows, batch_size)]
    total = sum(batch_loss(local, batch).item() * count_rows(batch) for batch in batches)
    return total / sum(map(count_rows, clients))


def assert_same_weights(found, module, tolerance=2e-5):
    torch.testing.assert_close(
        dict(found), dict(module.state_dict()), rtol=tolerance, atol=tolerance
    )
