"""Train multimodal LLMs with their encoders running inside the LLM's bubbles."""

from typing import TYPE_CHECKING, Any

from optimus_fx.api.compiled import CompiledModel, compile
from optimus_fx.api.explanation import Explanation, explain
from optimus_fx.api.profile import Profile
from optimus_fx.errors import (
    BatchError,
    CaptureError,
    CheckpointError,
    OptimusError,
    PlanError,
    RankError,
)
from optimus_fx.plan import Parallel, Plan

if TYPE_CHECKING:
    from optimus_fx.api.trainer.trainer import Trainer as Trainer

__all__ = [
    "BatchError",
    "CaptureError",
    "CheckpointError",
    "CompiledModel",
    "Explanation",
    "OptimusError",
    "Parallel",
    "Plan",
    "PlanError",
    "Profile",
    "RankError",
    "compile",
    "explain",
]


def __getattr__(name: str) -> Any:
    """Imports `Trainer` when it is first used, since it needs transformers and accelerate."""
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from optimus_fx.api.trainer.trainer import Trainer

    return Trainer
