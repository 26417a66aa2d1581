"""Refuses the layouts that a job's shapes rule out, and the jobs that are too large to simulate."""

import math

from optimus_fx.errors import PlanError
from optimus_fx.ir.grid import LLM
from optimus_fx.partitioner.balance import check_layers
from optimus_fx.plan import divisors
from optimus_fx.planner.candidates import Candidate, Space
from optimus_fx.planner.ranking import TOO_MANY_STAGES, UNEVEN_HEADS, Infeasible
from optimus_fx.simulator.job import Job
from optimus_fx.simulator.model import TRACED_SAMPLES

# So many passes of a microbatch through a layer, over all the timelines that are held, fit in 4 GB.
_MOST_LAYER_PASSES = 700_000
_MOST_LAYERS = 4096  # the trace of so many takes about 1 GB
_MOST_ELEMENTS = 1 << 60  # PyTorch counts a tensor's bytes in 63 bits
_SEARCHED_TIMELINES = 4  # one for each fill level
_ENDS = 2  # a part's embedding and head take as much memory as layers do
_TOO_LARGE = "are too large to simulate"


def check_space(job: Job, space: Space, timelines: int) -> None:
    """Raises the first candidate's refusal if none can run, before time is spent on tracing."""
    refusal = None
    for candidate in space:
        try:
            check_candidate(job, candidate, timelines)
            return
        except Infeasible as error:
            refusal = refusal or error
    if refusal:
        raise refusal


def check_candidate(job: Job, candidate: Candidate, timelines: int) -> int:
    """Refuses a candidate that cannot run. Returns the number of a replica's microbatches."""
    for name, grid in candidate.grids.items():
        shape, key = job.parts[name], "plan.llm" if name == LLM else "plan.encoder"
        if not shape.splits_by(grid.tp):
            fitting = [tp for tp in divisors(shape.heads) if shape.splits_by(tp)]
            raise Infeasible(
                f"{key} has tp={grid.tp}, but {name!r} has {shape.heads} heads and "
                f"{shape.kv_heads} key-value heads. Use tp in {fitting}.",
                UNEVEN_HEADS,
            )
        try:
            check_layers(key, name, grid, shape.layers)
        except PlanError as error:
            raise Infeasible(str(error), TOO_MANY_STAGES) from None
    replicas = job.cluster.gpus // candidate.llm.replica_size
    if max(job.llm.experts, 1) % (ep := candidate.llm.ep):
        fitting = divisors(math.gcd(max(job.llm.experts, 1), replicas))
        raise Infeasible(
            f"plan.llm has ep={ep}, but the LLM has {job.llm.experts or 'no'} experts. Use ep in "
            f"{fitting}."
        )
    count, rest = divmod(job.batch, replicas * candidate.microbatch)
    if rest:
        raise Infeasible(
            f"batch.global is {job.batch}, which is not a multiple of {replicas} replicas "
            f"times batch.microbatch = {candidate.microbatch}. Change one of the three.",
            "cannot share the batch evenly",
        )
    _check_size(job, max(candidate.microbatch, job.microbatch), count, timelines)
    return count


def _check_size(job: Job, samples: int, count: int, timelines: int) -> None:
    if (layers := sum(part.layers for part in job.parts.values())) > _MOST_LAYERS:
        message = f"The parts have {layers:,} layers in all, and the limit is {_MOST_LAYERS:,}."
        raise Infeasible(message, _TOO_LARGE)
    for name, part in job.parts.items():
        scores = part.heads * part.tokens * (part.attention == "unfused")
        rows = max(part.experts_per_token, 1) * max(2 * part.mlp, part.hidden)
        widest = max(part.vocab, rows, 3 * part.query_width, job.llm.hidden, scores)
        if max(samples, TRACED_SAMPLES[-1]) * part.frames * part.tokens * widest > _MOST_ELEMENTS:
            raise Infeasible(
                f"A tensor of {name!r} would be larger than PyTorch allows. Use fewer tokens or a "
                "smaller batch.microbatch.",
                _TOO_LARGE,
            )
    passes = count * sum(part.layers + _ENDS for part in job.parts.values())
    if passes > (limit := _MOST_LAYER_PASSES // (_SEARCHED_TIMELINES + timelines)):
        other = ", or do without --timeline or with a smaller --top" * (timelines > 1)
        raise Infeasible(
            f"A replica's {count:,} microbatches times its layers make {passes:,}, and the "
            f"limit is {limit:,}. Use a smaller batch.global or a larger "
            f"batch.microbatch{other}.",
            _TOO_LARGE,
        )
