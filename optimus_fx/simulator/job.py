"""What a job file holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from optimus_fx.cost.hardware import USABLE, Cluster
from optimus_fx.ir.grid import LLM
from optimus_fx.plan import Plan


@dataclass(frozen=True)
class Transformer:
    """The LLM, or an encoder, which has no vocabulary. `tokens` are those of one sample."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    tokens: int
    vocab: int = 0
    gated: bool = False
    attention: str = "flash"
    frozen: bool = False
    lora: int = 0  # the rank of the adapters in its layers, which alone train
    trains_head: bool = False  # even if it is frozen; an encoder's head is its projector

    @property
    def kv_width(self) -> int:
        return self.hidden * self.kv_heads // self.heads

    @property
    def layer_parameters(self) -> int:
        widths = 2 * self.hidden + 2 * self.kv_width + (2 + self.gated) * self.mlp
        return self.hidden * widths

    def splits_by(self, tp: int) -> bool:
        return self.heads % tp == 0 and (self.kv_heads % tp == 0 or self.kv_heads == 1)

    @property
    def sample_flops(self) -> float:
        """What a sample needs, as MFU counts it: no recomputation, and attention in full."""
        token = 2 * self.layers * (self.layer_parameters + 2 * self.tokens * self.hidden)
        passes = 3 if not (self.frozen or self.lora) else 2 if self.lora or self.vocab else 1
        return passes * self.tokens * (token + 2 * self.hidden * self.vocab)


@dataclass(frozen=True)
class Job:
    """`batch` and `microbatch` count samples."""

    cluster: Cluster
    llm: Transformer
    encoders: Mapping[str, Transformer]
    batch: int
    microbatch: int
    plan: Plan

    @property
    def parts(self) -> dict[str, Transformer]:
        return {**self.encoders, LLM: self.llm}

    @property
    def memory_limit(self) -> int:
        return self.plan.memory_limit or self.cluster.memory

    @property
    def memory_aim(self) -> int:
        """What the planner stays within if it can, so that the runtime and NCCL have room."""
        return self.plan.memory_limit or int(USABLE * self.cluster.memory)

    def with_plan(self, **changes: object) -> "Job":
        return replace(self, plan=replace(self.plan, **changes))  # type: ignore[arg-type]

    def mfu(self, step_seconds: float) -> float:
        flops = self.batch * sum(part.sample_flops for part in self.parts.values())
        return flops / (step_seconds * self.cluster.gpus * self.cluster.peak_flops)
