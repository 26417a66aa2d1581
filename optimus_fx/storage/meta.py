"""Gives a model that was built on the meta device what it needs to be traced."""

import logging
from collections.abc import Mapping

import torch
from torch import nn

from optimus_fx.errors import PlanError
from optimus_fx.storage.chunks import Stored
from optimus_fx.storage.hugging_face import compute_buffer

logger = logging.getLogger("optimus_fx")


def values_of_buffers(model: nn.Module, stored: Mapping[str, Stored]) -> dict[str, torch.Tensor]:
    """Returns the values of buffers that are `stored` or on the meta device. Changes nothing, and
    refuses a model that would lack any value."""
    lacking = {name: p for name, p in model.named_parameters() if name not in stored}
    for name in (name for name, parameter in lacking.items() if parameter.is_meta):
        remedy = "Pass compile `weights`, a safetensors folder or a hub name, or use explain."
        if stored:
            remedy = "`weights` does not have it. Build a new module off that device."
        raise PlanError(f"{name} is on the meta device. {remedy}")
    if stored and lacking:
        first = next(iter(lacking))
        logger.warning("%d parameters, such as %s, are not in `weights`.", len(lacking), first)
    values, persistent = {}, model.state_dict(keep_vars=True).keys()
    for name, buffer in model.named_buffers():
        if name in stored:
            values[name] = stored[name].whole()
        elif buffer.is_meta:
            if name in persistent or (value := compute_buffer(model, name)) is None:
                raise PlanError(
                    f"The buffer {name} is on the meta device, and no file has its value. Build "
                    "it on the CPU, as accelerate.init_empty_weights() does."
                )
            values[name] = value
    return values
