"""All that optimus_fx asks of transformers and the hub. Neither is needed for any other model."""

import copy
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from optimus_fx.errors import CheckpointError
from optimus_fx.ir.graphs import is_within
from optimus_fx.storage.assembled import Assembled, concatenated
from optimus_fx.storage.chunks import Stored

_FOLLOWED = "MergeModulelist", "Concatenate", "Transpose"  # of transformers' conversions


def is_pretrained_model(module: nn.Module) -> bool:
    library = sys.modules.get("transformers")
    return library is not None and isinstance(module, library.PreTrainedModel)


def download(name: str, patterns: list[str], commit: str | None = None) -> Path:
    """Returns a folder of the cache, named after its commit, with the files that match."""
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise FileNotFoundError("it is no folder, and a hub name needs huggingface_hub") from None
    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))
    except Exception as error:
        message = f"{Path(name).absolute()} does not exist, and as a hub name it fails: {error}"
        raise CheckpointError(f"Cannot read weights: {message}") from error


class Renamed(NamedTuple):
    """A file's key as the model has it. If a `converter` makes that weight, the key is one of those
    that match its `pattern`."""

    name: str
    converter: Any = None
    pattern: str | None = None


def renamer(model: Any) -> Callable[[str], Renamed]:
    """Returns a map from a file's keys to the model's. Many files have older releases' names."""
    if not is_pretrained_model(model):
        return Renamed
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules: Any = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    state = model.state_dict(keep_vars=True)

    def rename(key: str, converters: list[Any]) -> tuple[str, str | None]:
        return loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)

    def renamed(key: str) -> Renamed:
        name, pattern = rename(key, converters)
        if pattern is None:
            return Renamed(name)
        converter = next(rule for rule in converters if rename(key, [rule])[1] is not None)
        if all(type(step).__name__ in _FOLLOWED for step in converter.operations):
            return Renamed(name, converter, pattern)
        if key not in state:
            raise CheckpointError(
                f"transformers has to split or reorder {key} to make {name}. Load the model "
                "once, and write it with save_pretrained(folder, save_original_format=False)."
            )
        return Renamed(key)

    return renamed


def converted(converter: Any, parts: Mapping[Any, list[Stored]], shape: torch.Size) -> Stored:
    """Follows a converter's steps without reading any values. `parts` are by pattern, in order."""
    patterns = (pattern for pattern in converter.source_patterns if pattern in parts)
    groups = [list(map(Assembled.of, parts[pattern])) for pattern in patterns]
    for step in converter.operations:
        if (kind := type(step).__name__) == "MergeModulelist":
            groups = [[concatenated([x.unsqueezed(step.dim) for x in g], step.dim)] for g in groups]
        elif kind == "Concatenate":
            groups = [[concatenated([x for group in groups for x in group], step.dim)]]
        elif groups[0][0].shape != shape or not getattr(step, "check_dims", False):
            groups = [[x.transposed(step.dim0, step.dim1) for x in group] for group in groups]
    return groups[0][0]


def compute_buffer(model: nn.Module, name: str) -> torch.Tensor | None:
    """The value of a buffer that files leave out, such as a rotary table, if the model knows it."""
    path, _, leaf = name.rpartition(".")
    around = (module for at, module in model.named_modules() if is_within(path, at))
    owners: list[Any] = list(filter(is_pretrained_model, around))
    if not owners:
        return None
    results = []
    for fill in (0, 1):  # they differ if nothing sets it
        twin = copy.deepcopy(model.get_submodule(path)).to("meta")
        twin.register_buffer(leaf, torch.full_like(twin.get_buffer(leaf), fill, device="cpu"))
        with torch.no_grad(), torch.random.fork_rng([]):
            owners[-1]._init_weights(twin)
        results.append(twin.get_buffer(leaf))
    return results[0] if torch.equal(*results) else None


def write_configs(model: Any, folder: Path, dtype: torch.dtype) -> None:
    if not is_pretrained_model(model):
        return
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    for part in filter(None, (getattr(config, name, None) for name in config.sub_configs)):
        part.dtype = dtype
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
