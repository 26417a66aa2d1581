"""`export` writes what loads, and removes only what an export wrote."""

import peft
import pytest
import torch
import transformers as hf
from models import Plain, llava, microbatch, plain_microbatch
from parity import on_ranks, sgd
from safetensors.torch import load_file, save_file
from torch import nn

import optimus_fx
from optimus_fx import CheckpointError, Parallel, Plan, PlanError
from optimus_fx.checkpoint import exporting

Auto = hf.AutoModelForImageTextToText
BATCH = microbatch(0)


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return self.inner(**batch).loss


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("is_added", [False, True])
def test_an_adapter_is_exported_beside_its_base_or_merged(tmp_path, is_added):
    base, model = tmp_path / "base", llava(layers=2)
    model.save_pretrained(base)
    (base / "README.md").write_text("mine")
    before = contents(base)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["linear_2"])
    model = (model.add_adapter(config) or model) if is_added else peft.get_peft_model(model, config)

    def run(compiled):
        compiled.step(BATCH)
        sgd(compiled.parameters()).step()
        compiled.export(tmp_path / "adapter" if is_added else base, module="inner")
        if not is_added:
            compiled.export(tmp_path / "merged", module="inner", merge=True)
        return compiled.evaluate(BATCH)

    loss = on_ranks(Wrapper(model), Plan(llm=Parallel(tp=2)), run)[0]
    assert contents(base).items() >= before.items()
    folder = tmp_path / "adapter" if is_added else base
    loaded = [peft.PeftModel.from_pretrained(llava(layers=2), folder)]
    loaded += [] if is_added else [Auto.from_pretrained(tmp_path / "merged")]
    for own in loaded:
        torch.testing.assert_close(own.eval()(**BATCH).loss.detach(), loss)
    assert not torch.isclose(llava(layers=2)(**BATCH).loss, loss)


def test_trained_weights_outside_the_adapter_are_kept_and_no_model_lands_beside_it(tmp_path):
    model = peft.get_peft_model(llava(layers=1), peft.LoraConfig(target_modules=["q_proj"]))
    model.lm_head.requires_grad_(True)
    (compiled := optimus_fx.compile(model)).export(tmp_path)
    others = load_file(tmp_path / "trained_base_weights.safetensors")
    torch.testing.assert_close(
        others, {"base_model.model.lm_head.weight": model.lm_head.weight.data}
    )
    with pytest.raises(CheckpointError, match="would add the adapter there"):
        compiled.export(tmp_path, merge=True)


def test_an_export_replaces_the_one_before_and_nothing_else(tmp_path, monkeypatch):
    compiled = optimus_fx.compile(Plain())
    (tmp_path / "model-best-of-5.safetensors").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "_LEAST_FILE_BYTES", 1)
        compiled.export(tmp_path)
    assert len(contents(tmp_path)) > 3
    compiled.export(tmp_path, module="head")
    assert contents(tmp_path).keys() == {"model-best-of-5.safetensors", "model.safetensors"}
    assert load_file(tmp_path / "model.safetensors").keys() == {"weight", "bias"}
    with pytest.raises(PlanError, match="no module 'heads'"):
        compiled.export(tmp_path, module="heads")
    with pytest.raises(PlanError, match="needs a PeftModel"):
        compiled.export(tmp_path, merge=True)


@pytest.mark.parametrize("extra", [{}, {"other.weight": torch.ones(2)}])
def test_an_export_over_its_source_drops_no_tensor(tmp_path, extra):
    save_file(state := Plain().state_dict() | extra, tmp_path / "model.safetensors")
    compiled = optimus_fx.compile(Plain(), weights=tmp_path, example=plain_microbatch(0))
    if extra:
        with pytest.raises(CheckpointError, match=r"holds other\.weight, which the export would"):
            compiled.export(tmp_path)
    else:
        compiled.export(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(state))
