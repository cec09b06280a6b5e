"""Each way to multiply gives the products that NumPy does, played or replayed."""

import numpy as np
import pytest
import torch

from fedra.backends.torch import products, replays


@pytest.mark.parametrize("is_transposed", [False, True])
def test_large_products(is_transposed, monkeypatch):
    monkeypatch.setattr(products, "is_onednn_quicker", lambda: True)
    calls, by_onednn = [], products._by_onednn
    monkeypatch.setattr(products, "_by_onednn", lambda *a: calls.append(a) or by_onednn(*a))

    def play(arguments):
        x, y, bias = arguments
        return products.product(x[None], y)[0], products.plus_bias(bias, x, y) - bias

    replayer, chance = replays.Replayer(play), np.random.default_rng(0)
    for _ in range(20):
        x, y = chance.standard_normal((2, 170, 170), np.float32)
        x, y = (x.T, y.T) if is_transposed else (x, y)
        with torch.no_grad():
            results = replayer([*map(torch.from_numpy, (x, y)), torch.randn(170)])
        np.testing.assert_allclose(results, [np.float64(x) @ y] * 2, atol=2e-4)
    assert 0 < len(calls) < 40


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("rows", [(130,), (13, 10), (2, 5, 13)])
def test_products_with_few_columns(rows, is_transposed, monkeypatch):
    monkeypatch.setattr(products, "is_on_amd", lambda: True)
    calls, by_transposing = [], products._by_transposing
    monkeypatch.setattr(
        products, "_by_transposing", lambda *a: calls.append(a) or by_transposing(*a)
    )
    replayer = replays.Replayer(lambda arguments: [products.product(*arguments)])
    chance = np.random.default_rng(0)
    for _ in range(20):
        x, y = (chance.standard_normal(shape, np.float32) for shape in [(*rows, 300), (300, 10)])
        y = np.asfortranarray(y) if is_transposed else y
        with torch.no_grad():
            (result,) = replayer([*map(torch.from_numpy, (x, y))])
        np.testing.assert_allclose(result, np.float64(x) @ y, atol=2e-4)
        # A leaf may go on to call `view`, which fails on other strides.
        assert result.is_contiguous()
    assert 0 < len(calls) < 20
