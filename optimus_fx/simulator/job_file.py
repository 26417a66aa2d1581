"""Reads a job file. docs/jobs.md describes the format."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, NoReturn

import torch
from pydantic import BeforeValidator, Field, ValidationError, model_validator

from optimus_fx.cost.hardware import GPUS, Cluster
from optimus_fx.errors import JobError, PlanError
from optimus_fx.files import values
from optimus_fx.files.plans import MAX_RANKS, PlanFile, PlanTable
from optimus_fx.files.tables import BadKey, File, Table, first_complaint, read_file
from optimus_fx.files.values import Flag, Size, Text, count, folded, one_of, quantity
from optimus_fx.ir.grid import LLM
from optimus_fx.plan import Plan, check_degrees, plan_in
from optimus_fx.simulator import presets
from optimus_fx.simulator.job import Job, Transformer
from optimus_fx.words import suggest

MAX_ENCODERS = 16
_IMAGE_TOKENS = 1024  # of an encoder that takes images of any size
_Bandwidth = Annotated[float | None, quantity(values.BYTE_RATES, 1e6, 1e16, "400 Gbit/s")]
_Flops = Annotated[float | None, quantity(values.FLOP_RATES, 1e9, 1e20, "989 TFLOP/s")]
_Delay = Annotated[float | None, quantity(values.SECONDS, 1e-9, 1.0, "20 us")]
_Efficiency = Annotated[float | None, quantity(values.FRACTIONS, 0.01, 1.0, "70%")]
_Slowdown = Annotated[float | None, quantity(values.FRACTIONS, 0.0, 1.0, "15%")]


class _Rates(Table):
    """Each key that is given replaces that field of a `Cluster`."""

    gpu: Text | None = None
    memory: Size | None = None
    gpus_per_server: Annotated[int | None, count(4096)] = None
    multiprocessors: Annotated[int | None, count(4096)] = None
    peak_flops: _Flops = None
    matmul_efficiency: _Efficiency = None
    attention_efficiency: _Efficiency = None
    memory_bandwidth: _Bandwidth = None
    server_bandwidth: _Bandwidth = None
    network_bandwidth: _Bandwidth = None
    launch_seconds: _Delay = None
    server_latency: _Delay = None
    network_latency: _Delay = None
    tensor_slowdown: _Slowdown = None
    data_slowdown: _Slowdown = None
    speed_spread: _Slowdown = None


class _Cluster(_Rates):
    gpu: Annotated[str, one_of(GPUS)]
    gpus: Annotated[int, count(MAX_RANKS)]


class _Shape(Table):
    PRESETS: ClassVar[Mapping[str, dict[str, Any]]]
    preset: str = "encoder"
    model: str = ""
    layers: Annotated[int, count(2048)]
    hidden: Annotated[int, count(1 << 18)]
    heads: Annotated[int, count(1 << 12)]
    kv_heads: Annotated[int, count(1 << 12)] = 0
    mlp: Annotated[int, count(1 << 21)] = 0
    head_dim: Annotated[int, count(1 << 12)] = 0
    gated: Flag = False
    frozen: Flag = False
    attention: Annotated[str, one_of(("flash", "unfused"))] = "flash"

    @classmethod
    def completed(cls, given: dict[str, Any], folder: Path) -> dict[str, Any]:
        if "preset" in given and "model" in given:
            raise BadKey("preset", "and model are both given. Keep one")
        try:
            if "preset" in given:
                name = values.choice(given["preset"], cls.PRESETS)
                return cls.PRESETS[name] | given | {"preset": name}
            if "model" in given:
                model = values.text(given["model"])
                config = presets.read_config(model, folder)
                return presets.shape_of(config, cls is _Llm) | given
        except ValueError as error:
            raise BadKey("preset" if "preset" in given else "model", str(error)) from None
        return given

    @model_validator(mode="after")
    def _check_heads(self) -> Any:
        self.kv_heads, self.mlp = self.kv_heads or self.heads, self.mlp or 4 * self.hidden
        for key, whole in (("heads", "hidden"), ("kv_heads", "heads"))[bool(self.head_dim) :]:
            if (size := getattr(self, whole)) % getattr(self, key):
                raise BadKey(key, f"is {getattr(self, key)}, which does not divide {whole}, {size}")
        return self

    def shape(self) -> Transformer:
        return Transformer(**self.model_dump(exclude={"preset", "model", "name"}))


class _Llm(_Shape):
    PRESETS = presets.LLMS
    vocab: Annotated[int, count(1 << 24)] = 51200
    tokens: Annotated[int, count(1 << 25)] = Field(2048, alias="sequence")
    lora: Annotated[int, count(1 << 12)] = 0
    experts: Annotated[int, count(1 << 12)] = 0
    experts_per_token: Annotated[int, count(1 << 12)] = 0
    shared_mlp: Annotated[int, count(1 << 21)] = 0

    @model_validator(mode="after")
    def _check_experts(self) -> Any:
        if (self.experts_per_token or self.shared_mlp) and not self.experts:
            raise BadKey("experts", "is missing, and experts_per_token or shared_mlp needs it")
        if self.experts and not 0 < self.experts_per_token <= self.experts:
            raise BadKey("experts_per_token", f"must be given, from 1 to {self.experts}")
        return self


class _Encoder(_Shape):
    PRESETS = presets.ENCODERS
    name: Text = ""
    tokens: Annotated[int, count(1 << 25)]
    frames: Annotated[int, count(1 << 16)] = 1


class _Batch(Table):
    samples: Annotated[int, count(1 << 24)] = Field(alias="global")
    microbatch: Annotated[int, count()] = 1


def _listed(encoders: Any) -> list[Any]:
    listed = encoders if isinstance(encoders, list) else [encoders]
    if len(listed) > MAX_ENCODERS:
        raise ValueError(f"has {len(listed)} items, and the limit is {MAX_ENCODERS}")
    return listed


class _JobFile(File):
    cluster: _Cluster
    llm: _Llm
    encoders: Annotated[list[_Encoder], BeforeValidator(_listed)] = Field([])
    batch: _Batch
    plan: Any = Field({})  # it is not read if a plan file replaces it


class _ProfileFile(File):
    cluster: _Rates


def _refuse(path: Path, complaint: str) -> NoReturn:
    raise JobError(f"{path}: {complaint}")


def read_job(path: Path, plan_file: Path | None = None, profile: Path | None = None) -> Job:
    """The plan in `plan_file` replaces the job's own, and so does each key of `profile`."""
    file = read_file(path, _JobFile, JobError)
    cluster = _with_profile(replace(GPUS[file.cluster.gpu], **file.cluster.given()), profile)
    encoders: dict[str, Transformer] = {}
    for index, encoder in enumerate(file.encoders):
        name = encoder.name or encoder.preset + f"-{index + 1}" * (encoder.preset in encoders)
        if folded(name) in (LLM, *map(folded, encoders)):
            _refuse(path, f"encoders[{index}].name is {name!r}, which is taken.")
        encoders[name] = encoder.shape()
    samples, microbatch = file.batch.samples, file.batch.microbatch
    if microbatch > samples:
        _refuse(path, f"batch.microbatch is {microbatch}, and the limit is {samples:,}.")
    source, has_plan = plan_file or path, plan_file or "plan" in file.given()
    table = read_file(source, PlanFile, JobError).plan if has_plan else PlanTable()
    plan = _plan(table, source, encoders, cluster.gpus)
    if plan.microbatch_size and not (table.microbatches and plan.llm):
        microbatch = plan.microbatch_size
    elif table.microbatches and plan.llm:
        replicas = cluster.gpus // plan.llm.replica_size
        size, rest = divmod(samples, replicas * plan.microbatches)
        is_own = "microbatch" in file.batch.given() and not plan_file
        if rest or (size != microbatch and is_own) or plan.microbatch_size not in (None, size):
            product = f"plan.microbatches times {replicas} replicas times batch.microbatch"
            _refuse(source, f"{product} must be batch.global, {samples}.")
        microbatch = size
    job = Job(cluster, file.llm.shape(), encoders, samples, microbatch, plan)
    if file.llm.frozen and not file.llm.lora and all(x.frozen for x in encoders.values()):
        _refuse(path, "every part is frozen, so nothing trains.")
    return job


def _with_profile(cluster: Cluster, profile: Path | None) -> Cluster:
    rates = read_file(profile, _ProfileFile, JobError).cluster.given() if profile else {}
    return replace(cluster, **rates)


def job_of_model(
    model: str,
    profile: Path | None,
    *,
    gpu: str,
    batch_size: int,
    sequence: int,
    image_tokens: int | None,
    lora: int,
    freeze: Collection[str],
) -> Job:
    """Describes a Hugging Face model by its configuration, as `optimus-fx train` would train it."""
    try:
        config = presets.read_config(model, Path())
        shape = presets.shape_of(config, is_llm=True) | {"frozen": "llm" in freeze}
        llm = _Llm.model_validate(shape | {"sequence": sequence}).shape()
        encoders = {}
        if presets.tower_of(config) is not None:
            shape = presets.shape_of(config, is_llm=False)
            shape["tokens"] = image_tokens or shape.get("tokens", _IMAGE_TOKENS)
            encoder = _Encoder.model_validate(shape).shape()
            is_frozen = bool(lora) or "encoder" in freeze
            encoders["encoder"] = replace(encoder, frozen=is_frozen, trains_head=not lora)
    except ValidationError as error:
        raise JobError(f"{model!r} needs a job file: its {first_complaint(error)}") from None
    except ValueError as error:
        raise JobError(f"{error}.".replace("..", ".")) from None
    if llm.frozen and (lora or not encoders):
        raise JobError("--freeze llm leaves nothing to train.")
    cluster = _with_profile(GPUS[gpu], profile)
    plan = Plan(llm=None, dtype=torch.bfloat16)
    return Job(cluster, replace(llm, lora=lora), encoders, batch_size, 1, plan)


def _plan(table: PlanTable, path: Path, encoders: Mapping[str, Transformer], gpus: int) -> Plan:
    plan = plan_in(table, path, llm=None)
    if plan.encoder_modules is not None:
        _refuse(path, "plan.encoder_modules is for models. A job lists its [[encoders]].")
    if plan.dtype not in (None, torch.bfloat16):
        _refuse(path, "plan.dtype must be bfloat16: jobs are simulated in that alone.")
    if isinstance(plan.encoder, Mapping):
        names = {folded(name): name for name in encoders}
        for given in (given for given in plan.encoder if folded(given) not in names):
            hint = suggest(given, encoders) or f" They are: {', '.join(encoders) or 'none'}."
            _refuse(path, f"plan.encoder names {given!r}, which is not one of the encoders.{hint}")
        plan = replace(plan, encoder={names[folded(key)]: x for key, x in plan.encoder.items()})
    try:
        check_degrees(plan, gpus, "Change cluster.gpus")
    except PlanError as error:
        raise PlanError(f"{path}: {error}") from None
    return plan
