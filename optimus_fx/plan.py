"""What the user asks for: parallel degrees, and how to fill the bubbles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from optimus_fx.errors import PlanError, suggest

_CHOICES = {
    "schedule": ("auto", "1f1b", "interleaved", "zero-bubble"),
    "fill": ("none", "coarse", "fine", "full"),
    "kernels": ("auto", "aten", "triton"),
    "recompute": ("none", "selective", "full"),
}

# Fields of the interface that are refused beyond these values, so that none is ever ignored.
_SUPPORTED = {
    "schedule": ("auto", "1f1b"),
    "chunks": (1,),
    "sequence_parallel": (False,),
    "recompute": ("none",),
    "dtype": (None,),
    "memory_limit": (None,),
}


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise PlanError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def divisors(number: int) -> list[int]:
    return [candidate for candidate in range(1, number + 1) if number % candidate == 0]


@dataclass(frozen=True)
class Parallel:
    """Data, pipeline and tensor parallel degrees. `dp=None` takes the ranks that are left."""

    dp: int | None = None
    pp: int = 1
    tp: int = 1

    def __post_init__(self) -> None:
        if self.dp is not None:
            require_count("Parallel.dp", self.dp)
        require_count("Parallel.pp", self.pp)
        require_count("Parallel.tp", self.tp)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to spread a model over the ranks. docs/plans.md describes each field."""

    llm: Parallel | None = field(default_factory=Parallel)
    encoder: Parallel | Mapping[str, Parallel | None] | None = None
    encoder_modules: Sequence[str] | None = None
    microbatches: int = 1
    schedule: str = "auto"
    chunks: int = 1
    fill: str = "full"
    kernels: str = "auto"
    sequence_parallel: bool = False
    recompute: str = "none"
    dtype: torch.dtype | None = None
    memory_limit: int | None = None

    def __post_init__(self) -> None:
        require_count("Plan.microbatches", self.microbatches)
        require_count("Plan.chunks", self.chunks)
        for name, parallel in self._parallels().items():
            if not isinstance(parallel, Parallel):
                raise PlanError(
                    f"{name} must be a Parallel, such as Parallel(pp=2), not {parallel!r}."
                )
        modules = self.encoder_modules
        if modules is not None and not isinstance(modules, list | tuple):
            raise PlanError(f"Plan.encoder_modules must be a list of paths, not {modules!r}.")
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                hint = suggest(str(value).lower(), choices)
                raise PlanError(f"Plan.{name} must be one of {choices}, not {value!r}.{hint}")
        for name, supported in _SUPPORTED.items():
            value = getattr(self, name)
            if value not in supported:
                remedy = " or ".join(f"{name}={choice!r}" for choice in supported)
                raise PlanError(f"Plan.{name}={value!r} is not implemented. Use {remedy}.")

    def _parallels(self) -> dict[str, Parallel]:
        given: dict[str, Parallel | None] = {"Plan.llm": self.llm}
        if isinstance(self.encoder, Mapping):
            given |= {f"Plan.encoder[{path!r}]": value for path, value in self.encoder.items()}
        else:
            given["Plan.encoder"] = self.encoder
        return {name: value for name, value in given.items() if value is not None}


def check_fit(plan: Plan, model: torch.nn.Module, world_size: int) -> None:
    """Refuse what is wrong with a plan before anything is traced."""
    if not isinstance(model, torch.nn.Module):
        raise PlanError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(plan, Plan):
        raise PlanError(f"plan must be a Plan, such as Plan(llm=Parallel(pp=2)), not {plan!r}.")
    llm = plan.llm or Parallel()
    for name, parallel in plan._parallels().items():
        _check_world_size(name, parallel, world_size)
        for axis in ("pp", "tp"):
            own, whole = getattr(parallel, axis), getattr(llm, axis)
            if whole % own:
                raise PlanError(
                    f"{name} has {axis}={own}, which must divide the LLM's {axis}={whole}. "
                    f"Use {axis} in {divisors(whole)}."
                )
    modules = [path for path, _ in model.named_modules() if path]
    planned = plan.encoder if isinstance(plan.encoder, Mapping) else ()
    for name, paths in (("encoder", planned), ("encoder_modules", plan.encoder_modules or ())):
        for path in paths:
            if path not in modules:
                hint = suggest(str(path), modules) or " Use a path from model.named_modules()."
                raise PlanError(f"Plan.{name} names {path!r}, which is not a module.{hint}")


def _check_world_size(name: str, parallel: Parallel, world_size: int) -> None:
    replica = parallel.pp * parallel.tp
    if world_size % replica:
        raise PlanError(
            f"{name} has pp={parallel.pp} and tp={parallel.tp}, so it needs a multiple of "
            f"{replica} ranks, but the world size is {world_size}. Launch with "
            f"`torchrun --nproc-per-node {replica * (parallel.dp or 1)}`, or make pp * tp one of "
            f"{divisors(world_size)}."
        )
    if parallel.dp not in (None, world_size // replica):
        raise PlanError(
            f"{name} has dp={parallel.dp}, pp={parallel.pp} and tp={parallel.tp}, whose product "
            f"is not the world size, {world_size}. Use dp={world_size // replica}, or dp=None."
        )
