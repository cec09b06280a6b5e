"""A small transformer with LoRA (Hu et al., 2021) on its queries and values."""

import torch
from torch import nn

_WIDTH, _HEADS, _BLOCKS, _RANK = 128, 4, 2, 4


def _frozen(module):
    return module.requires_grad_(False)


class _Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = _frozen(nn.Linear(_WIDTH, _WIDTH))
        self.down = nn.Linear(_WIDTH, _RANK, bias=False)
        self.up = nn.Linear(_RANK, _WIDTH, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class _Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = _frozen(nn.LayerNorm(_WIDTH))
        self.query, self.value = _Adapted(), _Adapted()
        self.key, self.output = (_frozen(nn.Linear(_WIDTH, _WIDTH)) for _ in range(2))
        wide = [nn.Linear(_WIDTH, 4 * _WIDTH), nn.GELU(), nn.Linear(4 * _WIDTH, _WIDTH)]
        self.feed_forward = _frozen(nn.Sequential(nn.LayerNorm(_WIDTH), *wide))

    def forward(self, x):
        normed, layers = self.norm(x), (self.query, self.key, self.value)
        heads = (layer(normed).unflatten(2, (_HEADS, -1)).transpose(1, 2) for layer in layers)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.output(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class Transformer(nn.Module):
    def __init__(self, vocabulary, context, classes):
        super().__init__()
        self.embedding = _frozen(nn.Embedding(vocabulary, _WIDTH))
        self.positions = _frozen(nn.Parameter(torch.randn(context, _WIDTH)))
        self.blocks = nn.Sequential(*(_Block() for _ in range(_BLOCKS)))
        self.norm, self.head = _frozen(nn.LayerNorm(_WIDTH)), nn.Linear(_WIDTH, classes)
        _frozen(self.head.weight)

    def forward(self, words):
        return self.head(self.norm(self.blocks(self.embedding(words) + self.positions)[:, -1]))
