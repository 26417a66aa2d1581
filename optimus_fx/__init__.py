"""Train multimodal LLMs with their encoders running inside the LLM's bubbles."""

from optimus_fx.compiled import CompiledModel, compile
from optimus_fx.errors import (
    BatchError,
    CaptureError,
    CheckpointError,
    OptimusError,
    PlanError,
    RankError,
)
from optimus_fx.explanation import Explanation, explain
from optimus_fx.plan import Parallel, Plan
from optimus_fx.profile import Profile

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
