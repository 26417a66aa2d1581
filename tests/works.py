"""Made-up work for the scheduler, with no model."""

from hypothesis import strategies as st

from optimus_fx.cost.hardware import Link, Links, Slicing
from optimus_fx.ir.grid import LLM, Grid
from optimus_fx.plan import divisors
from optimus_fx.schedule.work import Input, Operation, Sync, Work

LLM_BYTES, ENCODER_BYTES = 100, 10


def make_work(
    llm,
    encoder,
    microbatches,
    kernels=4,
    kernel=0.25,
    link=0.5,
    send=0.0,
    sync=0.0,
    slowdown=0.0,
    units=1,
    frozen=False,
    replicas=True,
    experts=(),
):
    """An LLM pipeline rank takes 2 seconds forward and 4 backward, in two pieces a stage each way.

    A stage's forward keeps some bytes until its weight gradients are done. The stages with
    `experts` have an exchange after their first piece.
    """
    operations = []

    def add(part, stage, phase, seconds, **options):
        producer = max((i for i, op in enumerate(operations) if op.phase != "W"), default=None)
        inputs = () if producer is None else (Input(producer, f"value {producer}", 0),)
        operations.append(Operation(part, stage, phase, seconds, inputs, **options))

    def add_pass(part, grid, phase, pieces, seconds):
        kept = LLM_BYTES if part == LLM else 0 if frozen else ENCODER_BYTES
        slicing = Slicing(1 if part == LLM else units, seconds / 100)
        for stage in range(grid.stages) if phase == "F" else reversed(range(grid.stages)):
            names = frozenset({f"{part} {stage}"})
            for piece in range(pieces):
                sizes = dict.fromkeys(("kept", "scratch"), kept * (phase == "F" and piece == 0))
                add(part, stage, phase, seconds, weights=names, slicing=slicing, **sizes)
                if part == LLM and stage in experts and not piece:
                    add(part, stage, phase, link, is_collective=True, collective="ep-dispatch")
                if grid.tp > 1 and piece < pieces - 1:
                    add(part, stage, phase, link if part == LLM else link / 4, is_collective=True)
            if phase == "B":
                add(part, stage, "W", pieces * seconds, gradients=names, kept=-kept)

    add_pass("encoder", encoder, "F", kernels, kernel / encoder.size)
    add_pass(LLM, llm, "F", 2, 1.0 / llm.chunks)
    add_pass(LLM, llm, "B", 2, 1.0 / llm.chunks)
    if not frozen:
        add_pass("encoder", encoder, "B", kernels, kernel / encoder.size)
    grids = {"encoder": encoder, LLM: llm}
    trained = ["encoder"] * (not frozen) + [LLM] * replicas
    homes = [(part, stage) for part in trained for stage in range(grids[part].stages)]
    syncs = ()
    for bucket, (part, stage) in enumerate(homes if sync else ()):
        ranks = sum(grids[part].groups(llm, stage), ())
        syncs += (Sync(bucket, part, stage, ranks, frozenset({f"{part} {stage}"}), sync),)
    links = Links(Link(0.0, 1.0, slowdown), Link(send, 1.0), Link(0.0, 1.0, slowdown))
    return Work(grids, (tuple(operations),) * microbatches, links, syncs, syncs[::-1])


@st.composite
def works(draw):
    llm = Grid(draw(st.integers(1, 4)), draw(st.integers(1, 2)), draw(st.integers(1, 3)))
    encoder = Grid(*(draw(st.sampled_from(divisors(size))) for size in (llm.pp, llm.tp)))
    seconds = st.sampled_from([0.0, 0.1, 0.7, 3.0])
    times = {name: draw(seconds) for name in ("kernel", "link", "send", "sync")}
    others = {
        "slowdown": draw(st.sampled_from([0.0, 0.2])),
        "units": draw(st.sampled_from([1, 5])),
        "frozen": draw(st.booleans()),
        "replicas": draw(st.booleans()),
    }
    count, kernels = draw(st.integers(1, 13)), draw(st.integers(1, 3))
    return make_work(llm, encoder, count, kernels, **times, **others)
