"""What a job file holds."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from optimus_fx.cost.hardware import USABLE, Cluster
from optimus_fx.ir.grid import LLM
from optimus_fx.plan import Plan

_WHOLE_FRAMES = 14  # on each rank; then one more leaves them as even as `compile` asks


@dataclass(frozen=True)
class Transformer:
    """The LLM, or an encoder, which has no vocabulary. A sample has `frames` of so many `tokens`,
    which attend within their own. With `experts`, `mlp` is the width of each, and `shared_mlp` that
    of one for all tokens."""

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
    head_dim: int = 0  # unless the heads divide `hidden` among them
    experts: int = 0
    experts_per_token: int = 0
    shared_mlp: int = 0
    frames: int = 1

    @property
    def is_llama(self) -> bool:
        return self.gated and bool(self.vocab)

    def share(self, cp: int) -> tuple[int, int, int]:
        """Returns a CP rank's tokens and frames, and how many ranks gather their keys."""
        if self.frames >= _WHOLE_FRAMES * cp or self.frames % cp == 0:
            return self.tokens, -(-self.frames // cp), 1
        return -(-self.tokens // cp), self.frames, cp

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim or self.hidden

    @property
    def kv_width(self) -> int:
        return self.query_width * self.kv_heads // self.heads

    @property
    def may_share_heads(self) -> bool:
        """Whether a server's TP ranks can outnumber the key-value heads, and then share them."""
        return self.kv_heads in (1, 2, 4)

    @property
    def layer_parameters(self) -> int:
        """Those that a token meets."""
        mlp = max(self.experts_per_token, 1) * self.mlp + self.shared_mlp
        widths = 2 * self.query_width + 2 * self.kv_width + (2 + self.gated) * mlp + self.experts
        return self.hidden * widths

    def splits_by(self, tp: int) -> bool:
        is_shared = self.may_share_heads and tp % self.kv_heads == 0
        return self.heads % tp == 0 and (self.kv_heads % tp == 0 or is_shared)

    @property
    def sample_flops(self) -> float:
        """What a sample needs, as MFU counts it: no recomputation, and attention in full."""
        token = 2 * self.layers * (self.layer_parameters + 2 * self.tokens * self.query_width)
        passes = 3 if not (self.frozen or self.lora) else 2 if self.lora or self.vocab else 1
        return passes * self.frames * self.tokens * (token + 2 * self.hidden * self.vocab)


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
