"""Loads a model and its processor by name, and chooses what trains."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers
from torch import nn

from optimus_fx.errors import PlanError
from optimus_fx.ir.graphs import is_within
from optimus_fx.words import suggest


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = " ".join(str(error).split())[:400]
        raise PlanError(f"The model {name!r} cannot be loaded: {cause}") from None


def load_processor(options: argparse.Namespace) -> Any:
    with _loading(options.model):
        processor = transformers.AutoProcessor.from_pretrained(
            options.model, trust_remote_code=False
        )
    images = getattr(processor, "image_processor", None)
    for key, _ in options.processor:
        if not hasattr(processor, key) and not hasattr(images, key):
            hint = suggest(key, [*vars(processor), *getattr(images, "__dict__", ())])
            raise PlanError(f"--processor names {key!r}, which this processor lacks.{hint}")
    if options.processor:
        with _loading(options.model):
            processor = type(processor).from_pretrained(options.model, **dict(options.processor))
    if options.chat_template:
        processor.chat_template = options.chat_template.read_text(encoding="utf-8-sig")
    return processor


def load_model(options: argparse.Namespace, dtype: torch.dtype) -> Any:
    """In bfloat16 the weights keep their files' type, and the plan gives trained ones masters."""
    with _loading(options.model):
        config = transformers.AutoConfig.from_pretrained(options.model, trust_remote_code=False)
        sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = (
            transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        )
        stored = "auto" if dtype == torch.bfloat16 else dtype
        model = kind.from_pretrained(options.model, dtype=stored, trust_remote_code=False)
    frozen = [module for part in options.freeze for module in _modules_of(model, part)]
    if options.lora:
        transformers.set_seed(options.seed)
        model = peft.get_peft_model(model, _adapters(model, options, frozen))
    for module in frozen:
        module.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise PlanError("--freeze leaves nothing to train.")
    return model


def _modules_of(model: Any, part: str) -> list[nn.Module]:
    """`part` is "encoder", "llm", or a module's path or the end of it."""
    modules = dict(model.named_modules())
    found = [module for path, module in modules.items() if f".{path}".endswith(f".{part}")]
    if part.lower() in ("encoder", "vision"):
        found = [model.get_encoder(modality="image")]
    elif part.lower() == "llm":
        found = [model.get_decoder(), model.get_output_embeddings()]
    if not (found := [module for module in found if module not in (None, model)]):
        hint = suggest(part, [path for path in modules if path.count(".") < 2])
        raise PlanError(f"The model has no part {part!r}.{hint}")
    return found


def _adapters(model: Any, options: argparse.Namespace, frozen: list[nn.Module]) -> Any:
    paths = {module: path for path, module in model.named_modules()}
    parts = [x for part in options.lora_targets for x in _modules_of(model, part)]
    targets = [
        path
        for module, path in paths.items()
        if isinstance(module, nn.Linear) and module is not model.get_output_embeddings()
        if any(
            part is model or is_within(path, paths[part]) for part in parts or [model.get_decoder()]
        )
        if not any(is_within(path, paths[part]) for part in frozen)
    ]
    if not targets:
        raise PlanError("No linear layer is left for --lora. Check --lora-targets and --freeze.")
    alpha, dropout = options.lora_alpha or 2 * options.lora, options.lora_dropout
    return peft.LoraConfig(
        r=options.lora, lora_alpha=alpha, lora_dropout=dropout, target_modules=targets
    )
