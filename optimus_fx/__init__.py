"""Train multimodal LLMs with their encoders running inside the LLM's bubbles."""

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
