"""Has peft write a model's adapters, or the model with them merged in."""

import copy
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from optimus_fx.storage.hugging_face import is_pretrained_model

logger = logging.getLogger("optimus_fx")

Wholes = Mapping[int, torch.Tensor]  # parameters' values, by their ids

CONFIG, OTHERS = "adapter_config.json", "trained_base_weights.safetensors"
CARD = "README.md"  # peft writes one, which must not replace the user's


def is_peft_model(module: nn.Module) -> bool:
    library = sys.modules.get("peft")
    return library is not None and isinstance(module, library.PeftModel)


def has_adapters(module: nn.Module) -> bool:
    """Whether it has adapters, from `get_peft_model` or from transformers' `add_adapter`."""
    is_added = is_pretrained_model(module) and getattr(module, "_hf_peft_config_loaded", False)
    return is_peft_model(module) or is_added


def saved_ids(module: Any, merge: bool) -> set[int]:
    """The ids of the parameters that `save_pretrained` reads, as a copy with no values shows."""
    if merge:
        return set(map(id, module.parameters()))
    select, blank = sys.modules["peft"].get_peft_model_state_dict, _copy_with(module, {})
    state = blank.state_dict()
    saved = {
        tensor.untyped_storage()
        for name in module.peft_config
        for tensor in select(blank, state, name).values()
    }
    pairs = zip(module.parameters(), blank.parameters(), strict=True)
    return {id(parameter) for parameter, twin in pairs if twin.untyped_storage() in saved}


def write(module: nn.Module, wholes: Wholes, saved: set[int], merge: bool, folder: Path) -> None:
    """Saves `wholes` with peft. Those that it leaves out of `saved` get a file of their own."""
    twin = _copy_with(module, wholes)
    (twin.merge_and_unload() if merge else twin).save_pretrained(folder)
    left_out = wholes.keys() - saved
    others = {name: wholes[id(p)] for name, p in module.named_parameters() if id(p) in left_out}
    if others:
        save_file(others, folder / OTHERS, {"format": "pt"})
        logger.warning(
            "%s trains, but is no part of the adapter, so it is in %s. Load that with "
            "load_state_dict(..., strict=False), or export with merge=True.",
            min(others),
            OTHERS,
        )


def _copy_with(module: nn.Module, wholes: Wholes) -> Any:
    """Copies `module` with these values. Any other parameter is on the meta device."""
    copies: dict[int, Any] = {id(buffer): buffer.cpu().clone() for buffer in module.buffers()}
    for weight in module.parameters():
        blank = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        copies[id(weight)] = nn.Parameter(wholes.get(id(weight), blank), weight.requires_grad)
    return copy.deepcopy(module, copies)
