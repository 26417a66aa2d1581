"""Models on the meta device, safetensors folders, and export."""

import copy
from unittest.mock import Mock

import pytest
import torch
import transformers as hf
from models import Plain, llava, microbatch, plain_microbatch, steps_of
from parity import assert_same_training, on_ranks, train_compiled, train_eager
from safetensors.torch import save_file

import optimus_fx
from optimus_fx import CaptureError, CheckpointError, Parallel, Plan, PlanError
from optimus_fx.checkpoint import exporting
from optimus_fx.storage.pretrained import Pretrained


def on_meta(build, *args):
    with torch.device("meta"):
        return build(*args)


def test_a_meta_model_reads_its_shards_trains_and_is_exported(tmp_path, monkeypatch):
    model, steps = llava(tie_word_embeddings=True), steps_of(microbatch, 4)
    model.model.vision_tower.embeddings.requires_grad_(False)
    model.save_pretrained(tmp_path / "in", max_shard_size="40KB")  # under the names of version 4
    empty = on_meta(type(model), copy.deepcopy(model.config))
    empty.model.vision_tower.embeddings.requires_grad_(False)
    read, fill = [], Pretrained.fill

    def counting(self, chunks):
        read.extend(chunk.values.numel() for chunk in chunks)
        fill(self, chunks)

    def train(compiled):
        compiled.evaluate(steps[0][:1])
        counts.append(sum(read))
        trained = train_compiled(compiled, steps)
        compiled.export(tmp_path / "out")
        return trained

    counts = []
    monkeypatch.setattr(Pretrained, "fill", counting)
    monkeypatch.setattr(exporting, "_LEAST_FILE_BYTES", 1)
    # The planner's choice for the encoder follows the clock, and changes how much is read twice.
    plan = Plan(llm=Parallel(pp=2, tp=2), encoder=Parallel(pp=2))
    actual = on_ranks(empty, plan, train, weights=tmp_path / "in")[0]
    # This counts all four ranks, with the dead layer on each.
    assert min(counts) < 1.25 * model.num_parameters()
    assert_same_training(actual, train_eager(model, steps))

    exported, notes = hf.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not any(notes.values()) and len(list((tmp_path / "out").glob("*.safetensors"))) > 4
    torch.testing.assert_close(exported.state_dict(), actual[1], rtol=0, atol=0)
    prompt = {key: item for key, item in microbatch(9).items() if key != "labels"}
    answers = [own.eval().generate(**prompt, max_new_tokens=4) for own in (exported, model)]
    assert torch.equal(*answers)


def test_parts_come_from_several_files_and_a_new_one_keeps_its_values(tmp_path):
    model, steps = Plain(), steps_of(plain_microbatch)
    empty = on_meta(Plain)
    empty.words, empty.head = copy.deepcopy((model.words, model.head))
    weights = {path: tmp_path / f"{path}.safetensors" for path in ("senses.sight", "blocks")}
    for path, file in weights.items():
        save_file(model.get_submodule(path).state_dict(), file)
    weights[""] = tmp_path / "outranked.safetensors"
    save_file({"blocks.0.out.bias": torch.ones(16)}, weights[""])
    actual = on_ranks(empty, Plan(), lambda c: train_compiled(c, steps), size=2, weights=weights)
    assert_same_training(actual[0], train_eager(model, steps))


def test_weights_that_do_not_fit_are_refused(tmp_path):
    def refused(kind, text, state, model=None):
        save_file(state, tmp_path / "model.safetensors")
        with pytest.raises(kind, match=text):
            optimus_fx.compile(model or on_meta(Plain), weights=tmp_path)

    state = Plain().state_dict()
    refused(CheckpointError, "none of the weights", {"other": torch.ones(1)})
    refused(CheckpointError, "another model: head.bias", state | {"head.bias": torch.ones(3)})
    refused(CheckpointError, "quantised", state | {"head.bias": torch.ones(20, dtype=torch.int8)})
    refused(PlanError, "`weights` does not have it", {"head.bias": state["head.bias"]})
    tied = on_meta(Plain)
    tied.head.weight = tied.words.weight
    refused(CheckpointError, "is not tied there", state, tied)
    with_table = on_meta(Plain)
    with_table.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    refused(PlanError, "buffer table is on the meta device", state, with_table)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    for path in (tmp_path, tmp_path / "nowhere"):
        with pytest.raises(CheckpointError, match="Cannot read weights"):
            optimus_fx.compile(on_meta(Plain), weights=path)


def test_a_path_of_the_wrong_kind_is_told_where_it_belongs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=OSError("no repo")))
    compiled = optimus_fx.compile(Plain())
    compiled.save("run")
    compiled.export("trained")
    with pytest.raises(CheckpointError, match="which compile reads as `weights`"):
        compiled.load("trained")
    with pytest.raises(CheckpointError, match=r"which compiled\.load reads"):
        optimus_fx.compile(Plain(), weights="run")
    with pytest.raises(CheckpointError, match=r"traned does not exist, .* no repo"):
        optimus_fx.compile(Plain(), weights="traned")


def test_a_change_to_an_unread_weight_is_not_lost_in_silence(tmp_path):
    save_file(Plain().state_dict(), tmp_path / "model.safetensors")
    compiled = optimus_fx.compile(model := on_meta(Plain), weights=tmp_path)
    with pytest.raises(CheckpointError, match="still read from there"):
        compiled.export(tmp_path)
    torch.testing.assert_close(copy.deepcopy(model).state_dict(), Plain().state_dict())
    with pytest.raises(CaptureError, match=r"head\.bias cannot be changed before it is read"):
        model.head.bias.data[:3].zero_()


def test_a_file_that_changes_before_it_is_read_is_refused(tmp_path):
    save_file(state := Plain().state_dict(), file := tmp_path / "model.safetensors")
    compiled = optimus_fx.compile(on_meta(Plain), weights=tmp_path)
    save_file(state, file, {"from": "another run"})
    with pytest.raises(CheckpointError, match="has changed since compile"):
        compiled.step(plain_microbatch(0))
