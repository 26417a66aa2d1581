"""The state of every global random generator, as plain data."""

import random
from typing import Any

import numpy
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    state: dict[str, Any] = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    name, keys, *rest = numpy.random.get_state(legacy=True)
    return state | {"numpy": (name, numpy.asarray(keys).tolist(), *rest)}


def seeded_state(seed: int) -> dict[str, Any]:
    """Returns the state that `seed` would give the host's generators."""
    return {
        "torch": torch.Generator().manual_seed(seed).get_state(),
        "python": random.Random(seed).getstate(),
        "numpy": numpy.random.RandomState(seed).get_state(),
    }


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    """Restores the generators that `state` holds, and leaves the others alone."""
    setters: dict[str, Any] = {
        "torch": torch.set_rng_state,
        "python": random.setstate,
        "numpy": numpy.random.set_state,
    }
    if device.type == "cuda":
        setters["cuda"] = torch.cuda.set_rng_state
    for name in state.keys() & setters.keys():
        setters[name](state[name])
