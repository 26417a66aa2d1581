import pytest
import torch
from hypothesis import HealthCheck, settings

from optimus_fx.compiler import compiler
from optimus_fx.runtime import engine

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def assumed_links(monkeypatch):
    """Timing the links between threads would say nothing, and take half of a test's time."""
    monkeypatch.setattr(engine, "measure_links", lambda world, layout, links: links)


@pytest.fixture
def all_tokens(monkeypatch):
    """Layers and the head keep their dead tokens, as those do that cannot be packed."""
    monkeypatch.setattr(compiler, "packing_of", lambda plan, device: None)
