"""Teaches a small language model to say whether a graph is a ring, a star, a tree or a grid.

torchrun --nproc-per-node 2 examples/graphs.py

A message-passing encoder reads graphs of any size, joined as one with a list of edges. It is found
by dataflow, as a vision tower is, and runs in the pipeline's bubbles.
"""

import os
import random

import torch
import torch.nn.functional as F
from torch import nn

import optimus_fx
from optimus_fx import Parallel, Plan

WORDS = ["this", "graph", "is", "a", "ring", "star", "tree", "grid"]
WIDTH, DEGREES = 32, 8
PARENTS = {
    "ring": lambda node, size: [(node - 1) % size],
    "star": lambda node, size: [0] * (node > 0),
    "tree": lambda node, size: [(node - 1) // 2] * (node > 0),
    "grid": lambda node, size: [node - 1] * (node % 3 > 0) + [node - 3] * (node > 2),
}


class MessagePassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, nodes, edges):
        messages = self.message(nodes).index_select(0, edges[0])
        received = torch.zeros_like(nodes).index_add(0, edges[1], messages)
        return self.norm(nodes + self.update(F.gelu(received)))


class GraphEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project = nn.Linear(DEGREES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(MessagePassing() for _ in range(2))

    def forward(self, features, edges, membership):
        nodes = self.embed(features)
        for layer in self.layers:
            nodes = layer(nodes, edges)
        return self.project(membership @ nodes)


class GraphLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.words = GraphEncoder(), nn.Embedding(len(WORDS), WIDTH)
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, **options) for _ in range(2))
        self.layers, self.head = nn.ModuleList(layers), nn.Linear(WIDTH, len(WORDS))

    def forward(self, tokens, **graphs):
        x = torch.cat([self.encoder(**graphs)[:, None], self.words(tokens[:, :-1])], 1)
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


def loss_and_accuracy(model, microbatch):
    logits, tokens = model(**microbatch), microbatch["tokens"]
    is_right = logits[:, -1].argmax(-1) == tokens[:, -1]
    loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
    return {"loss": loss, "accuracy": is_right.float().mean()}


def microbatch_of(draw, graphs=8):
    edges, owners, sentences = [], [], []
    for graph in range(graphs):
        kind, size, first = draw.choice(list(PARENTS)), draw.randint(6, 40), len(owners)
        edges += [(first + x, first + y) for x in range(size) for y in PARENTS[kind](x, size)]
        owners += [graph] * size
        sentences.append([0, 1, 2, 3, WORDS.index(kind)])
    edges = torch.tensor(edges + [edge[::-1] for edge in edges]).T
    degrees = edges[0].bincount().clamp(max=DEGREES - 1)
    membership = F.one_hot(torch.tensor(owners)).T.float()
    return {
        "tokens": torch.tensor(sentences),
        "features": F.one_hot(degrees, DEGREES).float(),
        "edges": edges,
        "membership": membership / membership.sum(1, keepdim=True),
    }


def main():
    torch.manual_seed(0)
    ranks, is_first = int(os.environ.get("WORLD_SIZE", 1)), os.environ.get("RANK", "0") == "0"
    plan = Plan(llm=Parallel(pp=2 if ranks % 2 == 0 else 1))
    compiled = optimus_fx.compile(GraphLanguageModel(), plan, loss=loss_and_accuracy)
    optimizer = torch.optim.AdamW(compiled.parameters(), lr=5e-3)
    draw = random.Random(compiled.dp_rank)  # a replica's ranks must draw the same graphs
    for step in range(1, 41):
        loss = compiled.step([microbatch_of(draw) for _ in range(4)])
        optimizer.step()
        optimizer.zero_grad()
        if is_first and step % 10 == 0:
            print(f"step {step}: loss {loss:.3f}, accuracy {compiled.metrics['accuracy']:.0%}")
    compiled.evaluate([microbatch_of(draw, graphs=64)])
    if is_first:
        print(compiled.table())
        print(f"Held-out accuracy: {compiled.metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
