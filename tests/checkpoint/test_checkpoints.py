"""`save` and `load`. `test_restarts.py` kills real ranks."""

import errno
import hashlib
import json
import math
import os
import pickle
import random
import shutil
import threading
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Plain, plain_microbatch, steps_of
from parity import adamw, assert_same_training, on_ranks, train_compiled, train_eager
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import optimus_fx
from optimus_fx import CheckpointError, Parallel, Plan
from optimus_fx.checkpoint import saving
from optimus_fx.cost import model as cost_model
from optimus_fx.storage import folders, pointer
from optimus_fx.storage.chunks import chunks_of_run

STEPS = steps_of(plain_microbatch, 4, steps=3)


def train(compiled, optimizer, steps):
    return train_compiled(compiled, steps, lambda _: optimizer)


def first_step(path, optimize=adamw):
    def run(compiled):
        optimizer = optimize(compiled.parameters())
        train(compiled, optimizer, STEPS[:1])
        compiled.save(path, optimizer, extra={"epoch": 3})
        return train(compiled, optimizer, STEPS[1:])

    return run


def the_rest(path, optimize=adamw, steps_first=0):
    def run(compiled):
        optimizer = optimize(compiled.parameters())
        for step in STEPS[:steps_first]:
            train(compiled, optimizer, [step])
        assert compiled.load(path, optimizer) == {"epoch": 3}
        return train(compiled, optimizer, STEPS[1:])

    return run


@pytest.mark.parametrize(
    ("llm", "steps_first"), [(Parallel(dp=2, pp=2), 1), (Parallel(dp=3), 0), (Parallel(), 0)]
)
def test_another_plan_and_world_size_resume(tmp_path, llm, steps_first):
    saved = Plan(llm=Parallel(dp=2, tp=2), sequence_parallel=True)
    on_ranks(Plain(style="split"), saved, first_step(tmp_path))
    resume = the_rest(tmp_path, steps_first=steps_first)
    history, state = train_eager(Plain(style="split"), STEPS, optimize=adamw)
    actual = on_ranks(Plain(style="split"), Plan(llm=llm), resume)[0]
    assert_same_training(actual, (history[1:], state))


@pytest.mark.parametrize(("dtype", "example"), [(None, None), (torch.bfloat16, STEPS[0])])
def test_the_same_plan_resumes_bit_for_bit_whatever_the_clock_says(
    tmp_path, monkeypatch, dtype, example
):
    plan, clock = Plan(llm=Parallel(pp=2, tp=2), dtype=dtype), random.Random(0)
    monkeypatch.setattr(cost_model, "time_kernel", lambda *_: 1e-4 * clock.lognormvariate(0, 2))
    expected = on_ranks(Plain(dropout=0.2), plan, first_step(tmp_path))[0]
    model = Plain(dropout=0.2)
    torch.manual_seed(77)
    actual = on_ranks(model, plan, the_rest(tmp_path), example=example)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_a_meta_model_resumes_after_its_checkpoint_is_replaced(tmp_path):
    save_file(Plain(("sight", "sound")).state_dict(), tmp_path / "model.safetensors")
    model, path = Plain(("sight", "sound")), tmp_path / "run"  # no step uses the second encoder
    nn.init.zeros_(model.senses["sound"][0].bias)
    expected = on_ranks(model, Plan(llm=Parallel(pp=2)), first_step(path))[0]

    def resume(compiled):
        optimizer = adamw(compiled.parameters())
        compiled.load(path, optimizer)
        assert all("not yet read" in repr(item) for item in compiled.parameters())
        compiled.save(path, optimizer, extra={"epoch": 3})
        trained = train(compiled, optimizer, STEPS[1:])
        compiled.save(tmp_path / "later")
        return trained

    assert_same_training(
        on_ranks(model.to("meta"), Plan(llm=Parallel(tp=2)), resume, weights=tmp_path)[0], expected
    )
    again = on_ranks(Plain(("sight", "sound")), Plan(), the_rest(path))[0]
    assert_same_training(again, expected)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_another_set_of_frozen_parameters_resumes(tmp_path, kind):
    def optimize(parameters, lr=1e-2):
        return kind([item for item in parameters if item.requires_grad], lr=lr, eps=1e-3)

    def frozen(model, part):
        model.requires_grad_(True).get_submodule(part).requires_grad_(False)
        return model

    eager = Plain()
    optimizer = optimize(eager.parameters())
    train_eager(frozen(eager, "senses"), STEPS[:1], optimize=lambda _: optimizer)
    expected = train_eager(frozen(eager, "blocks"), STEPS[1:], optimize=lambda _: optimizer)
    on_ranks(frozen(Plain(), "senses"), Plan(llm=Parallel(dp=2)), first_step(tmp_path, optimize))
    resume = the_rest(tmp_path, lambda parameters: optimize(parameters, lr=9.0))
    assert_same_training(on_ranks(frozen(Plain(), "blocks"), Plan(), resume, size=2)[0], expected)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = adamw(parameters)
        self.step, self.zero_grad = self.inner.step, self.inner.zero_grad

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def test_an_optimizer_with_a_state_dict_of_its_own_resumes(tmp_path):
    expected = on_ranks(Plain(), Plan(), first_step(tmp_path, Wrapper), size=2)[0]
    assert_same_training(on_ranks(Plain(), Plan(), the_rest(tmp_path, Wrapper))[0], expected)


def test_sharded_extras_and_the_state_of_a_parameter_outside_the_model_resume(tmp_path):
    def run(compiled):
        outside = nn.Parameter(torch.ones(2))
        first, second = (adamw([*compiled.parameters(), outside]) for _ in range(2))
        compiled.step(STEPS[0])
        outside.grad = torch.ones(2)
        first.step()
        weight = next(compiled.parameters())
        compiled.save(tmp_path, first, extra=[weight.detach() * 2])
        assert torch.equal(compiled.load(tmp_path, second)[0], weight.detach() * 2)
        torch.testing.assert_close(second.state[outside], first.state[outside])

    on_ranks(Plain(), Plan(), run, size=2)


def test_random_generators_resume(tmp_path):
    def draws():
        return torch.rand(()).item(), random.random(), numpy.random.rand()

    compiled = optimus_fx.compile(Plain())
    compiled.save(tmp_path)
    expected = draws()
    compiled.load(tmp_path)
    assert draws() == expected


def test_more_ranks_go_on_sharing_a_generator_that_all_shared(tmp_path):
    def save(compiled):
        random.seed(compiled.dp_rank)
        torch.set_rng_state(state)
        compiled.save(tmp_path)

    def resume(compiled):
        torch.manual_seed(compiled.dp_rank)
        compiled.load(tmp_path)
        return torch.get_rng_state()

    state = torch.Generator().manual_seed(5).get_state()
    on_ranks(Plain(), Plan(), save, size=2)
    assert all(torch.equal(own, state) for own in on_ranks(Plain(), Plan(), resume, size=3))


def test_state_of_other_shapes_and_numpy_rates_resume(tmp_path):
    def optimize(parameters):
        return torch.optim.Adafactor(parameters, lr=numpy.float64(0.01))

    expected = on_ranks(Plain(), Plan(), first_step(tmp_path, optimize))[0]
    assert_same_training(on_ranks(Plain(), Plan(), the_rest(tmp_path, optimize))[0], expected)


def test_a_save_survives_a_pointer_that_cannot_be_read_back(tmp_path, monkeypatch):
    def stale(*_, **__):
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

    def sync_or_fail(path):
        if path == tmp_path:  # the pointer has just moved
            patch.setattr(Path, "read_text", stale)
            stale()

    compiled = optimus_fx.compile(Plain())
    compiled.save(tmp_path, extra="first")
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="Stale"):
        patch.setattr(pointer, "sync", sync_or_fail)
        compiled.save(tmp_path, extra="second")
    assert compiled.load(tmp_path) == "second"


def test_pytorchs_own_tools_read_it_under_the_models_names(tmp_path):
    def run(compiled):
        state = train_compiled(compiled, STEPS[:1])[1]
        compiled.save(tmp_path)
        return state

    state = on_ranks(Plain(), Plan(llm=Parallel(dp=3, tp=2)), run)[0]
    dcp_to_torch_save(pointer.current_folder(tmp_path), tmp_path / "all.pt")
    stored = torch.load(tmp_path / "all.pt")
    torch.testing.assert_close(
        {key: stored[f"model.{key}"] for key in state}, state, rtol=0, atol=0
    )


def test_a_background_save_holds_the_state_at_its_call(tmp_path, monkeypatch):
    trained, write = threading.Event(), folders.write
    monkeypatch.setattr(folders, "write", lambda *args: trained.wait(300) and write(*args))

    def run(compiled):
        optimizer = adamw(compiled.parameters())
        train(compiled, optimizer, STEPS[:1])
        compiled.save(tmp_path, optimizer, extra := {"epoch": 3}, background=True)
        extra["epoch"] = 4
        outcome = train(compiled, optimizer, STEPS[1:])
        assert trained.is_set() or not (tmp_path / "current").exists()
        trained.set()
        compiled.wait_for_save()
        return outcome

    expected = on_ranks(Plain(), Plan(), run, size=2)[0]
    torch.testing.assert_close(on_ranks(Plain(), Plan(), the_rest(tmp_path), size=2)[0], expected)


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_on_one_rank_leaves_the_previous_checkpoint(tmp_path, monkeypatch, background):
    write, is_full = folders.write, threading.Event()

    def write_or_fail(folder, entries, rank, ranks):
        written = write(folder, entries, rank, ranks)
        if rank == 1 and is_full.is_set():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return written

    def run(compiled):
        compiled.save(tmp_path, extra="first")
        compiled.save(tmp_path, extra="second")
        is_full.set()
        with pytest.raises(CheckpointError, match="No space left"):
            compiled.save(tmp_path, extra="third", background=background)
            compiled.wait_for_save()
        with pytest.raises(CheckpointError, match="`extra` may hold"):
            compiled.save(tmp_path, extra=object())
        assert compiled.load(tmp_path) == "second"

    monkeypatch.setattr(folders, "write", write_or_fail)
    on_ranks(Plain(), Plan(), run, size=2)
    assert len(list(tmp_path.glob("state-*"))) == 1


def flipped(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("damage", [flipped, lambda data: data[: len(data) // 2], None])
def test_damage_to_any_file_is_refused_before_a_weight_changes(tmp_path, damage):
    on_ranks(Plain(), Plan(), first_step(tmp_path), size=2)

    def load(compiled):
        with pytest.raises(CheckpointError):
            compiled.load(tmp_path, adamw(compiled.parameters()))
        return compiled.full_state_dict()

    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert len(files) == 5
    for file in files:
        data = file.read_bytes()
        file.write_bytes(damage(data)) if damage else file.unlink()
        state = on_ranks(Plain(), Plan(), load, size=2)[0]
        torch.testing.assert_close(state, Plain().state_dict(), rtol=0, atol=0)
        file.write_bytes(data)


def test_a_checkpoint_of_something_else_is_refused(tmp_path, monkeypatch):
    compiled = optimus_fx.compile(Plain())
    compiled.save(tmp_path)
    with pytest.raises(CheckpointError, match="another model's"):
        optimus_fx.compile(Plain(("sound",))).load(tmp_path)
    tied = Plain()
    tied.head.weight = tied.words.weight
    with pytest.raises(CheckpointError, match=r"tied to words\.weight only here"):
        optimus_fx.compile(tied).load(tmp_path)
    with pytest.raises(CheckpointError, match="without an optimizer"):
        compiled.load(tmp_path, adamw(compiled.parameters()))
    compiled.save(tmp_path, adamw(compiled.parameters()))
    with pytest.raises(CheckpointError, match="not of a SGD"):
        compiled.load(tmp_path, torch.optim.SGD(compiled.parameters()))
    monkeypatch.setattr(saving, "FORMAT_VERSION", 1)
    with pytest.raises(CheckpointError, match="format version 2"):
        compiled.load(tmp_path)


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(6, 4), nn.Linear(4, 6)
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, text):
        return nn.functional.cross_entropy(self.head(self.words(text)) * self.scale, text)


VERSION_2 = Path(__file__).parent.parent / "data" / "checkpoint-version-2"


def test_format_version_2_resumes():
    """Commit b30a3d4 saved it from two TP ranks, after one step of AdamW from seed 0."""
    batch = {"text": torch.arange(6)}
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW((eager := Tiny()).parameters(), lr=0.1)
    for _ in range(2):
        eager(**batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def resume(compiled):
        optimizer = torch.optim.AdamW(compiled.parameters())
        assert compiled.load(VERSION_2, optimizer) == {"step": 1}
        compiled.step(batch)
        optimizer.step()
        return compiled.full_state_dict()

    actual = on_ranks(Tiny(), Plan(llm=Parallel(dp=2, tp=2)), resume)[0]
    torch.testing.assert_close(actual, eager.state_dict())


def test_metadata_cannot_call_a_function(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = shutil.copytree(VERSION_2, tmp_path / "copy")
    folder, data = pointer.current_folder(path), pickle.dumps(Payload())
    (folder / ".metadata").write_bytes(data)
    checksums = {".metadata": [len(data), hashlib.sha256(data).hexdigest()]}
    (folder / "checksums.json").write_text(json.dumps(checksums))
    with pytest.raises(CheckpointError, match="it would run"):
        optimus_fx.compile(Tiny()).load(path)
    assert not (tmp_path / "made").exists()


@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_the_chunks_of_a_run_hold_its_elements(sizes, data):
    whole = torch.arange(math.prod(sizes)).view(sizes)
    first, last = sorted(data.draw(st.integers(0, whole.numel())) for _ in range(2))
    chunks = list(chunks_of_run(whole.flatten()[first:last], first, sizes))
    assert all(torch.equal(chunk.values, whole[chunk.slices]) for chunk in chunks)
    assert sum(chunk.values.numel() for chunk in chunks) == last - first
    assert len(chunks) <= max(2 * len(sizes) - 1, 1)
