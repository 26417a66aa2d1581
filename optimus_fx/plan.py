"""What the user asks for: parallel degrees, and how to fill the bubbles."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from optimus_fx.errors import PlanError
from optimus_fx.files.plans import CHOICES, HOST, Degrees, PlanFile, PlanTable, write_plan
from optimus_fx.files.tables import read_file
from optimus_fx.words import suggest

_DTYPES_OF_MODELS = None, torch.bfloat16, torch.float32, torch.float64


def require_count(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise PlanError(f"{name} must be a whole number, 1 or more, not {value!r}.")


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


@dataclass(frozen=True)
class Parallel:
    """Data, pipeline and tensor parallel degrees. `dp=None` takes the ranks that are left. Each
    `ep` of the LLM's replicas divide its experts among them, and `cp` ranks divide a sequence.

    `fsdp` shards the weights over all replicas, over those of a "host", or over so many.
    """

    dp: int | None = None
    pp: int = 1
    tp: int = 1
    ep: int = 1
    cp: int = 1
    fsdp: bool | int | str = False

    def __post_init__(self) -> None:
        if self.dp is not None:
            require_count("Parallel.dp", self.dp)
        require_count("Parallel.pp", self.pp)
        require_count("Parallel.tp", self.tp)
        require_count("Parallel.ep", self.ep)
        require_count("Parallel.cp", self.cp)
        is_count = type(self.fsdp) is int and self.fsdp > 1
        if not (is_count or isinstance(self.fsdp, bool) or self.fsdp == HOST):
            raise PlanError(
                f"Parallel.fsdp must be True, False, {HOST!r} or a number of replicas, 2 or more, "
                f"not {self.fsdp!r}."
            )

    @property
    def replica_size(self) -> int:
        return self.pp * self.tp * self.cp

    @property
    def degrees(self) -> str:
        """Such as "pp=2 tp=1 fsdp=True". It leaves out `dp`, and the rarer axes if unused."""
        rare = {"ep": self.ep > 1, "cp": self.cp > 1, "fsdp": self.fsdp}
        shown = ("pp", "tp", *(axis for axis, is_used in rare.items() if is_used))
        return " ".join(f"{axis}={getattr(self, axis)}" for axis in shown)

    @property
    def least_ranks(self) -> int:
        """The smallest world that it fits."""
        sharers = self.fsdp if isinstance(self.fsdp, int) else 1
        return self.replica_size * (self.dp or math.lcm(self.ep, sharers or 1))


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How to spread a model over the ranks. docs/plans.md describes each field."""

    llm: Parallel | None = field(default_factory=Parallel)
    encoder: Parallel | Mapping[str, Parallel | None] | None = None
    encoder_modules: Sequence[str] | None = None
    microbatches: int = 1
    microbatch_size: int | None = None
    schedule: str = "auto"
    chunks: int | None = None
    fill: str = "full"
    kernels: str = "auto"
    inductor: bool | None = None
    sequence_parallel: bool = False
    recompute: str = "none"
    dtype: torch.dtype | None = None
    memory_limit: int | None = None
    encoder_cache: int | None = None

    def __post_init__(self) -> None:
        require_count("Plan.microbatches", self.microbatches)
        for name in ("microbatch_size", "chunks", "memory_limit", "encoder_cache"):
            if getattr(self, name) is not None:
                require_count(f"Plan.{name}", getattr(self, name))
        for name, parallel in self._parallels().items():
            if not isinstance(parallel, Parallel):
                raise PlanError(
                    f"{name} must be a Parallel, such as Parallel(pp=2), not {parallel!r}."
                )
            if parallel.ep > 1 and name != "Plan.llm":
                raise PlanError(f"{name} has ep={parallel.ep}, which is for the LLM. Use ep=1.")
            if parallel.cp > 1 and name != "Plan.llm":
                raise PlanError(
                    f"{name} has cp={parallel.cp}. Give it to the LLM alone: the encoders of its "
                    "cp ranks then share the images and frames."
                )
        modules = self.encoder_modules
        if modules is not None and not isinstance(modules, list | tuple):
            raise PlanError(f"Plan.encoder_modules must be a list of paths, not {modules!r}.")
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value not in choices:
                hint = suggest(str(value).lower(), choices)
                raise PlanError(f"Plan.{name} must be one of {choices}, not {value!r}.{hint}")
        if not isinstance(self.inductor, bool | None):
            raise PlanError(f"Plan.inductor must be True, False or None, not {self.inductor!r}.")
        if self.schedule == "1f1b" and self.chunks not in (None, 1):
            raise PlanError(
                f"Plan.chunks={self.chunks} needs schedule='interleaved' or 'zero-bubble', since "
                "'1f1b' has one chunk a rank."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a plan file, which `Plan.load` reads."""
        write_plan(vars(self), Path(path))

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Plan":
        """Reads a plan file, or a job file's plan."""
        return plan_in(read_file(Path(path), PlanFile, PlanError).plan, Path(path))

    @property
    def is_lockstep(self) -> bool:
        """Whether replicas meet in mid-step, and so must run as many microbatches."""
        return any(parallel.fsdp or parallel.ep > 1 for parallel in self._parallels().values())

    @property
    def is_frugal(self) -> bool:
        """Whether any FSDP is the user's own choice, with no limit to say what it may spend."""
        return self.llm is not None and self.memory_limit is None

    def _parallels(self) -> dict[str, Parallel]:
        given: dict[str, Parallel | None] = {"Plan.llm": self.llm}
        if isinstance(self.encoder, Mapping):
            given |= {f"Plan.encoder[{path!r}]": value for path, value in self.encoder.items()}
        else:
            given["Plan.encoder"] = self.encoder
        return {name: value for name, value in given.items() if value is not None}


class DefaultPlan(Plan):
    """Stands for no plan: every rank is a replica if that fits, and else the planner searches."""


NO_PLAN = DefaultPlan(llm=None, recompute="auto")


def check_fit(plan: Plan, model: torch.nn.Module, world_size: int) -> None:
    """Refuses what is wrong with a plan before anything is traced."""
    if not isinstance(model, torch.nn.Module):
        raise PlanError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
    if not isinstance(plan, Plan):
        raise PlanError(f"plan must be a Plan, such as Plan(llm=Parallel(pp=2)), not {plan!r}.")
    if plan.dtype not in _DTYPES_OF_MODELS:
        why = " float16 loses small gradients unless the loss is scaled." * (
            plan.dtype == torch.half
        )
        raise PlanError(f"Plan.dtype must be one of {_DTYPES_OF_MODELS}, not {plan.dtype!r}.{why}")
    if not isinstance(plan.sequence_parallel, bool):
        given = repr(plan.sequence_parallel)
        raise PlanError(f"Plan.sequence_parallel must be True or False, not {given}.")
    check_degrees(plan, world_size)
    modules = [path for path, _ in model.named_modules() if path]
    planned = plan.encoder if isinstance(plan.encoder, Mapping) else ()
    for name, paths in (("encoder", planned), ("encoder_modules", plan.encoder_modules or ())):
        for path in paths:
            if path not in modules:
                hint = suggest(str(path), modules) or " Use a path from model.named_modules()."
                raise PlanError(f"Plan.{name} names {path!r}, which is not a module.{hint}")


def check_degrees(plan: Plan, world_size: int, other_size: str = "") -> None:
    """Refuses degrees that do not fit. `other_size` replaces the advice to use torchrun."""
    for name, parallel in plan._parallels().items():
        _check_world_size(name, parallel, world_size, other_size)
        if plan.llm and type(parallel.fsdp) is int:
            _check_sharers(name, parallel.fsdp, world_size // plan.llm.replica_size)
        for axis in ("pp", "tp") if plan.llm else ():
            degree, llm_degree = getattr(parallel, axis), getattr(plan.llm, axis)
            if llm_degree % degree:
                raise PlanError(
                    f"{name} has {axis}={degree}, which must divide the LLM's {axis}={llm_degree}. "
                    f"Use {axis} in {divisors(llm_degree)}."
                )


def _check_sharers(name: str, fsdp: int, replicas: int) -> None:
    if replicas % fsdp:
        others = "".join(f", {count}" for count in divisors(replicas)[1:])
        raise PlanError(
            f"{name} has fsdp={fsdp}, which must divide the LLM's dp={replicas}. Use one of "
            f"True, {HOST!r}{others}."
        )


def _check_world_size(name: str, parallel: Parallel, world_size: int, other_size: str) -> None:
    replica, cp = parallel.replica_size, parallel.cp
    degrees = f"pp={parallel.pp} and tp={parallel.tp}"
    degrees = f"pp={parallel.pp}, tp={parallel.tp} and cp={cp}" if cp > 1 else degrees
    if world_size % replica:
        launch = f"Launch with `torchrun --nproc-per-node {parallel.least_ranks}`"
        raise PlanError(
            f"{name} has {degrees}, so it needs a multiple of {replica} ranks, but the world size "
            f"is {world_size}. {other_size or launch}, or make pp * tp{' * cp' * (cp > 1)} one of "
            f"{divisors(world_size)}."
        )
    if parallel.dp not in (None, world_size // replica):
        raise PlanError(
            f"{name} has dp={parallel.dp}, {degrees}, whose product is not the world size, "
            f"{world_size}. Use dp={world_size // replica}, or dp=None."
        )
    if (replicas := world_size // replica) % parallel.ep:
        raise PlanError(
            f"{name} has ep={parallel.ep}, which must divide dp, and {world_size} ranks give "
            f"dp={replicas}. Use ep in {divisors(replicas)}, or a multiple of "
            f"{replica * parallel.ep} ranks."
        )


def plan_in(table: PlanTable, path: Path, **defaults: Any) -> Plan:
    def built(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: built(member) for key, member in value.items()}
        return Parallel(**value.given()) if isinstance(value, Degrees) else value

    try:
        return Plan(**defaults | built(table.given()))
    except PlanError as error:
        raise PlanError(f"{path}: {error}") from None
