import pytest
import torch
from hypothesis import HealthCheck, settings

from optimus_fx.capture import cache

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)

SCALARS = (bool, int, float, str)
_traces = {}


def public_scalars(module):
    scalars = {name: item for name, item in vars(module).items() if isinstance(item, SCALARS)}
    return {name: item for name, item in scalars.items() if not name.startswith("_")}


@pytest.fixture
def shared_traces(monkeypatch):
    """Tracing is most of a test's time, so in-process ranks and plans share their traces."""
    capture = cache.capture

    def capture_once(model, weights, outline, microbatch, device, backward):
        key = repr(
            (
                model,
                getattr(model, "config", None),
                weights,
                torch.is_autocast_enabled("cpu"),
                [public_scalars(module) for module in model.modules()],
                microbatch.signature(),
                backward,
            )
        )

        def look_up(trace):
            stores = {"batch": microbatch.leaves, "constant": trace.constants}
            return lambda item: stores.get(item.kind, dict(model.named_buffers()))[item.name]

        known = _traces.setdefault(key, [])
        for trace in known:
            if trace.host.run(look_up(trace)) is not None:
                return trace
        known.append(capture(model, weights, outline, microbatch, device, backward))
        return known[-1]

    monkeypatch.setattr(cache, "capture", capture_once)
