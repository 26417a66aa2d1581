"""Reads a job file. docs/jobs.md describes the format."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from optimus_fx.cost.hardware import GPUS, Cluster
from optimus_fx.errors import JobError, PlanError
from optimus_fx.files import tables
from optimus_fx.files.plans import JOB_TABLES, MAX_RANKS
from optimus_fx.files.tables import Table, folded, read_file
from optimus_fx.ir.grid import LLM
from optimus_fx.plan import PLAN_KEYS, Plan, check_degrees, plan_in
from optimus_fx.simulator import presets
from optimus_fx.simulator.job import Job, Transformer
from optimus_fx.words import suggest

MAX_ENCODERS = 16
_LIMITS = {
    "layers": 2048,
    "hidden": 1 << 18,
    "heads": 1 << 12,
    "kv_heads": 1 << 12,
    "mlp": 1 << 21,
    "vocab": 1 << 24,
    "tokens": 1 << 25,
    "samples": 1 << 24,
}
_SHAPE_KEYS = (
    "preset",
    "model",
    "layers",
    "hidden",
    "heads",
    "kv_heads",
    "mlp",
    "gated",
    "attention",
)

# Each rate's units, its least and largest value, and an example.
_BANDWIDTH = tables.BYTE_RATES, 1e6, 1e16, "400 Gbit/s"
_DELAY = tables.SECONDS, 1e-9, 1.0, "20 us"
_RATES = {
    "peak_flops": (tables.FLOP_RATES, 1e9, 1e20, "989 TFLOP/s"),
    **dict.fromkeys(
        ("matmul_efficiency", "attention_efficiency"), (tables.FRACTIONS, 0.01, 1.0, "70%")
    ),
    **dict.fromkeys(("memory_bandwidth", "server_bandwidth", "network_bandwidth"), _BANDWIDTH),
    **dict.fromkeys(("launch_seconds", "server_latency", "network_latency"), _DELAY),
    **dict.fromkeys(("tensor_slowdown", "data_slowdown"), (tables.FRACTIONS, 0.0, 1.0, "15%")),
}
_COUNTS = ("gpus_per_server", "multiprocessors")
_GPU_KEYS = ("gpu", "memory", *_COUNTS, *_RATES)


def read_job(path: Path, plan_file: Path | None = None, profile: Path | None = None) -> Job:
    """The plan in `plan_file` replaces the job's own, and so does each key of `profile`."""
    file = read_file(path, JobError, JOB_TABLES)
    cluster = _cluster(file.table("cluster", ("gpus", *_GPU_KEYS)))
    if profile:
        cluster = _profiled(cluster, read_file(profile, JobError, ["cluster"]))
    llm = _transformer(file.table("llm", (*_SHAPE_KEYS, "vocab", "sequence")), is_llm=True)
    encoders = _encoders(file)
    batch = file.table("batch", ("global", "microbatch"))
    samples = batch.count("global", most=_LIMITS["samples"])
    microbatch = batch.count("microbatch", 1, most=samples)

    holder = read_file(plan_file, JobError, JOB_TABLES) if plan_file else file
    table = holder.table("plan", PLAN_KEYS, None if plan_file else {})
    plan = _plan(table, encoders, cluster.gpus)
    if "microbatches" in table and plan.llm:
        replicas = cluster.gpus // (plan.llm.pp * plan.llm.tp)
        size, rest = divmod(samples, replicas * plan.microbatches)
        if rest or (size != microbatch and "microbatch" in batch and not plan_file):
            table.refuse(
                "microbatches",
                f"times {replicas} replicas times batch.microbatch must be batch.global, {samples}",
            )
        microbatch = size
    return Job(cluster, llm, encoders, samples, microbatch, plan)


def _cluster(table: Table) -> Cluster:
    gpus = table.count("gpus", most=MAX_RANKS)
    return replace(GPUS[table.name("gpu", GPUS)], gpus=gpus, **_rates(table))


def _profiled(cluster: Cluster, file: Table) -> Cluster:
    """A profile's `gpu` is only a name."""
    table = file.table("cluster", _GPU_KEYS)
    return replace(cluster, gpu=table.text("gpu", cluster.gpu), **_rates(table))


def _rates(table: Table) -> dict[str, Any]:
    changes: dict[str, Any] = {key: table.count(key, most=4096) for key in _COUNTS if key in table}
    changes |= {key: table.quantity(key, *rate) for key, rate in _RATES.items() if key in table}
    return changes | ({"memory": table.size("memory")} if "memory" in table else {})


def _encoders(file: Table) -> dict[str, Transformer]:
    listed = file.get("encoders", [])
    listed = listed if isinstance(listed, list) else [listed]
    if len(listed) > MAX_ENCODERS:
        file.refuse("encoders", f"has {len(listed)} items, and the limit is {MAX_ENCODERS}")
    encoders: dict[str, Transformer] = {}
    for index, content in enumerate(listed):
        table = file.within(f"encoders[{index}]", content).only(
            (*_SHAPE_KEYS, "name", "tokens", "frozen")
        )
        shape = _transformer(table, is_llm=False)
        name = table.name("preset", presets.ENCODERS) if "preset" in table else "encoder"
        name = table.text("name", f"{name}-{index + 1}" if name in encoders else name)
        if folded(name) in (LLM, *map(folded, encoders)):
            table.refuse("name", f"is {name!r}, which is taken")
        encoders[name] = shape
    return encoders


def _transformer(table: Table, is_llm: bool) -> Transformer:
    known = _known_shape(table, is_llm)

    def count(key: str, default: int | None = None) -> int:
        return table.count(key, known.get(key, default), _LIMITS[key])

    layers, hidden, heads = count("layers"), count("hidden"), count("heads")
    kv_heads = count("kv_heads", heads)
    if hidden % heads:
        table.refuse("heads", f"is {heads}, which does not divide hidden, {hidden}")
    if heads % kv_heads:
        table.refuse("kv_heads", f"is {kv_heads}, which does not divide heads, {heads}")
    return Transformer(
        layers,
        hidden,
        heads,
        kv_heads,
        mlp=count("mlp", 4 * hidden),
        tokens=table.count("sequence", 2048, _LIMITS["tokens"]) if is_llm else count("tokens"),
        vocab=count("vocab", 51200) if is_llm else 0,
        gated=table.flag("gated", known.get("gated", False)),
        attention=table.name("attention", ("flash", "unfused"), "flash"),
        frozen=table.flag("frozen", False),
    )


def _known_shape(table: Table, is_llm: bool) -> Mapping[str, Any]:
    if "preset" in table and "model" in table:
        table.refuse("preset", "and model are both given. Keep one")
    if "preset" in table:
        known = presets.LLMS if is_llm else presets.ENCODERS
        return known[table.name("preset", known)]
    if "model" not in table:
        return {}
    model = table.text("model")
    try:
        return presets.from_hugging_face(model, table.path.parent, is_llm)
    except ValueError as error:
        table.refuse("model", f"{model!r} {error}")


def _plan(table: Table, encoders: Mapping[str, Transformer], gpus: int) -> Plan:
    plan = plan_in(table, llm=None)
    if plan.encoder_modules is not None:
        table.refuse("encoder_modules", "is for models. A job lists its [[encoders]]")
    if plan.dtype not in (None, torch.bfloat16):
        table.refuse("dtype", "must be bfloat16: jobs are simulated in that alone")
    if isinstance(plan.encoder, Mapping):
        names = {folded(name): name for name in encoders}
        for given in (given for given in plan.encoder if folded(given) not in names):
            hint = suggest(given, encoders) or f" They are: {', '.join(encoders) or 'none'}."
            table.refuse("encoder", f"names {given!r}, which is not one of the encoders.{hint}")
        plan = replace(
            plan, encoder={names[folded(name)]: own for name, own in plan.encoder.items()}
        )
    try:
        check_degrees(plan, gpus, "Change cluster.gpus")
    except PlanError as error:
        raise PlanError(f"{table.path}: {error}") from None
    return plan
