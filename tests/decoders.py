"""A plain decoder whose masks, layers and loss can be swapped, and batches with dead tokens."""

import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, HEADS, IGNORED = 32, 4, -100


class Layer(nn.Module):
    """Grouped heads, a table of positions, and a `twist` that may move data between tokens."""

    def __init__(self, twist=None):
        super().__init__()
        self.twist, self.norm = twist, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 24), nn.GELU(), nn.Linear(24, WIDTH))

    def forward(self, x, mask, table):
        heads = self.qkv(self.norm(x)).unflatten(2, (2 * HEADS, -1)).transpose(1, 2)
        q, k, v = heads.split([HEADS, HEADS // 2, HEADS // 2], 1)
        options = {"is_causal": mask is None, "enable_gqa": True}
        mixed = F.scaled_dot_product_attention(q * table, k * table, v, mask, **options)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = x + self.mlp(x) * x.detach().tanh()
        return self.twist(x) if self.twist else x


def shifted(logits, labels, **options):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


class Decoder(nn.Module):
    def __init__(self, loss=shifted, vocabulary=20, twist=None):
        super().__init__()
        torch.manual_seed(0)
        self.loss, self.words = loss, nn.Embedding(vocabulary, WIDTH)
        self.layers = nn.ModuleList([Layer(), Layer(twist), Layer()])
        self.norm, self.head = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, vocabulary)
        self.double()

    def forward(self, text, labels, mask=None):
        x = self.words(text)
        table = torch.arange(text.shape[1], dtype=x.dtype)[:, None] + torch.arange(WIDTH // HEADS)
        for layer in self.layers:
            x = layer(x, mask, table.cos().to(x.device))
        return self.loss(self.head(self.norm(x)), labels)


def _causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def _packed(real, rng):
    sample = torch.tensor([[rng.random() < 0.15 for _ in row] for row in real]).cumsum(1)
    return _causal(real.shape[1]) & (sample[:, None] == sample[:, :, None])


def _with_block(real, rng):
    """Some tokens see each other, as those of an image do."""
    is_inside = (torch.arange(real.shape[1]) - rng.randint(2, 8)).abs() < 3
    return (_causal(real.shape[1]) | (is_inside & is_inside[:, None])) & real[:, None]


# Each takes which tokens are no padding, and gives (samples, queries or 1, keys).
MASKS = {
    "none": lambda real, rng: None,
    "causal": lambda real, rng: _causal(real.shape[1]) & real[:, None],
    "both ways": lambda real, rng: real[:, None],
    "packed": _packed,
    "sliding": lambda real, rng: _causal(real.shape[1]).triu(-3) & real[:, None],
    "block": _with_block,
    "additive": lambda real, rng: real[:, None].double().log(),
    "every other": lambda real, rng: _causal(real.shape[1]) & _same_parity(real.shape[1]),
}


def _same_parity(length):
    return (torch.arange(length) - torch.arange(length)[None, :, None]) % 2 == 0


def microbatch(seed, mask="causal", side="right", samples=3, length=24, labelled=0.4, words=20):
    """The first sample is full, and the others lack at least a third. Labels lie here and there."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    length += rng.randrange(8)
    lengths = [length, *(rng.randint(3, 2 * length // 3) for _ in range(samples - 1))]
    real = torch.arange(length) < torch.tensor(lengths)[:, None]
    real = real.flip(1) if side == "left" else real
    text = torch.randint(0, words, real.shape, generator=generator)
    is_label = real & (torch.rand(real.shape, generator=generator) < labelled)
    made = MASKS[mask](real, rng)
    batch = {"text": text, "labels": text.masked_fill(~is_label, IGNORED)}
    return batch if made is None else {**batch, "mask": made[:, None]}
