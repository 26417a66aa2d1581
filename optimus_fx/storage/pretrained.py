"""Finds a model's weights in safetensors files, without reading them."""

import glob
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import nn

from optimus_fx.errors import CheckpointError, PlanError
from optimus_fx.storage import hugging_face
from optimus_fx.storage.assembled import Assembled
from optimus_fx.storage.chunks import Chunk, Stored
from optimus_fx.storage.folders import failing_as
from optimus_fx.storage.pointer import is_checkpoint
from optimus_fx.words import suggest

Location = str | os.PathLike[str]
Weights = Location | Mapping[str, Location]  # for the model, or by module path

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"


class Pretrained(Stored):
    def __init__(self, file: Path, key: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.file, self._key, self.shape, self.dtype = file, key, torch.Size(shape), dtype
        self._identity = _identity(file)

    def fill(self, chunks: Sequence[Chunk]) -> None:
        # Opened anew each time: an open file's pages would count as this process's memory.
        with failing_as(f"Cannot read {self.file}"), safe_open(self.file, "pt") as file:
            if _identity(self.file) != self._identity:
                raise CheckpointError(f"{self.file} has changed since compile, before it was read.")
            for chunk in chunks:
                chunk.values.copy_(file.get_slice(self._key)[chunk.slices or ...])


def _identity(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


class Source(NamedTuple):
    """A folder with the weights of a `module`, and the keys there that the module lacks."""

    folder: Path
    module: str
    unused: frozenset[str]


def find_weights(
    model: nn.Module, weights: Weights, checks_ties: bool, downloads: Mapping[str, Path]
) -> tuple[dict[str, Stored], list[Source]]:
    """Maps the model's parameter and buffer names to their values in files, which may lack some.

    An inner module's files outrank those of a module around it. `downloads` has the folder of each
    hub name.
    """
    names = {id(t): name for name, t in (*model.named_parameters(), *model.named_buffers())}
    modules = dict(model.named_modules())
    by_name: dict[str, Stored] = {}
    sources = []
    for path, location in sorted(_by_module(weights).items(), key=lambda pair: len(pair[0])):
        if path not in modules:
            raise PlanError(f"weights names {path!r}, which is no module.{suggest(path, modules)}")
        state = modules[path].state_dict(keep_vars=True)
        with failing_as(f"Cannot read weights from {location}"):
            files = _files(Path(downloads.get(str(location), location)))
            listed, unused = _listed(files, state, modules[path])
        if not listed:
            raise CheckpointError(f"{location} has none of the weights of {path or 'the model'}.")
        here: dict[str, Stored] = {}
        for key, stored in listed.items():
            if stored.shape != state[key].shape:
                raise CheckpointError(
                    f"{location} holds another model: {key} has shape {tuple(stored.shape)} "
                    f"there, and {tuple(state[key].shape)} here."
                )
            first = here.setdefault(names[id(state[key])], stored)
            if checks_ties and not first.equals(stored):
                raise CheckpointError(f"{location} holds another model: {key} is not tied there.")
        by_name |= here
        sources.append(Source(files[0].parent.resolve(), path, unused))
    return by_name, sources


def _listed(
    files: Sequence[Path], state: Mapping[str, torch.Tensor], module: nn.Module
) -> tuple[dict[str, Stored], frozenset[str]]:
    """Returns where the files have each `state` tensor, and the keys that `module` lacks."""
    listed: dict[str, Stored] = {}
    parts: dict[str, dict[str, tuple[hugging_face.Renamed, Stored]]] = defaultdict(dict)
    unused, rename = set(), hugging_face.renamer(module)
    for path in files:
        with safe_open(path, "pt") as file:
            for key in sorted(file.keys()):
                renamed = rename(key)
                if (name := renamed.name) not in state and (name := key) not in state:
                    unused.add(key)
                    continue
                _check_not_quantised(key, file.get_slice(key).get_dtype(), state[name])
                shape = file.get_slice(key).get_shape()
                listed[name] = Pretrained(path.absolute(), key, shape, state[name].dtype)
                if renamed.converter and name == renamed.name:
                    parts[name][key] = renamed, listed[name]
    for name, by_key in parts.items():
        by_pattern = defaultdict(list)
        for key in sorted(by_key, key=lambda key: (len(key), key)):  # expert 9 comes before 10
            renamed, stored = by_key[key]
            by_pattern[renamed.pattern].append(stored)
        listed[name] = hugging_face.converted(renamed.converter, by_pattern, state[name].shape)
    return listed, frozenset(unused)


def folders_of(stored: Stored) -> set[Path]:
    """Returns the folders that a weight is still to be read from."""
    parts = [part.stored for part in stored.parts] if isinstance(stored, Assembled) else [stored]
    return {part.file.parent.resolve() for part in parts if isinstance(part, Pretrained)}


def _check_not_quantised(key: str, kind: str, target: torch.Tensor) -> None:
    is_narrow = kind.startswith(("I", "U", "F8", "F6", "F4"))
    if is_narrow and target.is_floating_point() and target.element_size() > 1:
        raise ValueError(f"{key} is quantised to {kind}. Use the model's unquantised weights.")


def indexed_files(folder: Path) -> list[Path]:
    names = json.loads((folder / INDEX).read_text())["weight_map"].values()
    return [folder / name for name in sorted(set(names))]


def _by_module(weights: Weights) -> Mapping[str, Location]:
    return weights if isinstance(weights, Mapping) else {"": weights}


def hub_names(weights: Weights) -> list[str]:
    """Returns the locations that look like a hub name and are no local path."""
    texts = {location for location in _by_module(weights).values() if isinstance(location, str)}
    names = (text for text in texts if text.count("/") < 2 and text[:1].isalnum())
    return sorted(name for name in names if not Path(name).exists())


def download(name: str) -> Path:
    """Brings a hub model's weights into the cache, and returns their folder."""
    with failing_as(f"Cannot read weights from {name}"):
        folder = hugging_face.download(name, [INDEX, SINGLE])
        if (folder / SINGLE).exists():
            return folder
        patterns = ["model*.safetensors"]
        if (folder / INDEX).exists():  # shards may have any name
            missing = (file for file in indexed_files(folder) if not file.exists())
            patterns = [glob.escape(file.relative_to(folder).as_posix()) for file in missing]
        if not patterns:  # huggingface_hub 1 refuses a named commit offline, even if it is cached
            return folder
        return hugging_face.download(name, patterns, commit=folder.name)


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if (path / SINGLE).exists():
        return [path / SINGLE]
    if (path / INDEX).exists():
        return indexed_files(path)
    if not (files := sorted(path.glob("*.safetensors"))):
        if is_checkpoint(path):
            raise FileNotFoundError("it is a checkpoint, which compiled.load reads")
        raise FileNotFoundError("there is no such folder, or it has no .safetensors file")
    return files
