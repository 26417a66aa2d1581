"""What ranks tell each other in a save, a load and an export must not grow with the parameters."""

import pickle
from collections import Counter

import pytest
import torch
from parity import adamw, on_ranks
from safetensors.torch import save_file
from threads import ThreadWorld
from torch import nn

from optimus_fx import CheckpointError, Plan, PlanError
from optimus_fx.storage.pretrained import Pretrained

BATCH = {"x": torch.ones(2, 8)}


class Layers(nn.Sequential):
    def __init__(self, count):
        super().__init__(*(nn.Linear(8, 8) for _ in range(count)))

    def forward(self, x):
        return super().forward(x).mean()


class CountedStore:
    def __init__(self, store, sizes):
        self._store, self._sizes = store, sizes

    def __getattr__(self, name):
        return getattr(self._store, name)

    def set(self, key, data):
        self._sizes.append(len(data))
        self._store.set(key, data)


def traffic(monkeypatch, path, layers, ranks):
    """Returns the bytes that rank 1 receives in each call, and those that all put in the store."""
    received, posted, exchange = Counter(), [], ThreadWorld.exchange

    def counted(world, item, group):
        items = exchange(world, item, group)
        if world.rank == 1:
            received["so far"] += sum(len(pickle.dumps(one)) for one in items)
        return items

    def run(compiled):
        world, optimizer = compiled._engine.world, adamw(compiled.parameters())
        compiled.step(BATCH)
        optimizer.step()
        world.store = CountedStore(world.store, posted)
        calls = {
            "save": lambda: compiled.save(path / "run", optimizer),
            "load": lambda: compiled.load(path / "run", optimizer),
            "export": lambda: compiled.export(path / "out"),
            "full_state_dict": compiled.full_state_dict,
        }
        sizes = {}
        for name, call in calls.items():
            before = received["so far"]
            call()
            sizes[name] = received["so far"] - before
        return sizes

    with monkeypatch.context() as patch:
        patch.setattr(ThreadWorld, "exchange", counted)
        return on_ranks(Layers(layers), Plan(), run, size=ranks)[1], sum(posted)


def test_control_traffic_does_not_grow_as_ranks_times_parameters(tmp_path, monkeypatch):
    few, _ = traffic(monkeypatch, tmp_path, layers=4, ranks=2)
    many, posted = traffic(monkeypatch, tmp_path, layers=40, ranks=2)
    assert many == pytest.approx(few, abs=16)  # a pickled checksum's length varies
    assert max(many.values()) < 2000
    # Each chunk is listed once, and only the rank that commits reads the lists.
    assert traffic(monkeypatch, tmp_path, layers=40, ranks=8)[1] < 1.5 * posted


def test_a_counter_that_only_another_rank_has_is_saved(tmp_path):
    def run(compiled):
        first, second = (adamw(compiled.parameters()) for _ in range(2))
        compiled.step(BATCH)
        first.step()
        weight = next(compiled.parameters())
        if compiled.dp_rank:
            first.state[weight]["restarts"] = 7
        compiled.save(tmp_path, first)
        compiled.load(tmp_path, second)
        return second.state[weight]["restarts"], second.state[weight]["step"].item()

    assert on_ranks(Layers(2), Plan(), run, size=3) == [(7, 1)] * 3


def test_only_the_first_rank_reads_unread_weights_and_all_hear_if_it_cannot(tmp_path, monkeypatch):
    save_file(state := Layers(2).state_dict(), file := tmp_path / "model.safetensors")
    reads, fill = [], Pretrained.fill
    monkeypatch.setattr(Pretrained, "fill", lambda *args: reads.append(fill(*args)))

    def run(compiled):
        compiled.export(tmp_path / "out")
        assert len(reads) == len(state)
        file.write_bytes(b"")
        with pytest.raises(CheckpointError, match="Cannot read"):
            compiled.full_state_dict()

    on_ranks(Layers(2).to("meta"), Plan(), run, size=3, weights=tmp_path)


def test_ranks_that_export_different_modules_are_refused(tmp_path):
    def run(compiled):
        compiled.step(BATCH)
        with pytest.raises(PlanError, match="the same `module`"):
            compiled.export(tmp_path, module=str(compiled.dp_rank))

    on_ranks(Layers(2), Plan(), run, size=2)
