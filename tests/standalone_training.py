"""A user's script that needs only torch and optimus_fx. It pipelines over however many ranks."""

import copy
import os

import torch
import torch.nn.functional as F
from torch import nn

import optimus_fx
from optimus_fx import Parallel, Plan


def layers():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = layers()
        self.words = nn.Embedding(10, 8)
        self.blocks = layers()
        self.head = nn.Linear(8, 10)

    def forward(self, image, text, labels):
        hidden = self.blocks(self.words(text) + self.encoder(image))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def losses_of(step, parameters):
    optimizer, losses = torch.optim.SGD(parameters, lr=0.5), []
    for _ in range(3):
        losses.append(step().item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def main():
    torch.manual_seed(0)
    eager = Captioner()
    text, labels = torch.randint(10, (2, 4, 5))
    batch = {"image": torch.randn(4, 5, 8), "text": text, "labels": labels}
    stages = int(os.environ.get("WORLD_SIZE", 1))
    plan = Plan(llm=Parallel(pp=stages), encoder_modules=["encoder"], microbatches=2)
    compiled = optimus_fx.compile(copy.deepcopy(eager), plan)

    def eager_step():
        loss = eager(**batch)
        loss.backward()
        return loss

    losses = losses_of(lambda: compiled.step(batch), compiled.parameters())
    expected = losses_of(eager_step, eager.parameters())
    torch.testing.assert_close(losses, expected, rtol=2e-5, atol=0)
    assert losses[-1] < losses[0]
    # One write, so that the ranks' lines cannot mix.
    print(f"Trained with {optimus_fx.__file__}\n", end="")


if __name__ == "__main__":
    main()
