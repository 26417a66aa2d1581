"""The model's whole weights, one at a time: for a state dict, or for a Hugging Face folder."""

import json
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from optimus_fx.errors import CheckpointError
from optimus_fx.runtime.engine import Engine
from optimus_fx.storage.folders import failing_as
from optimus_fx.storage.hugging_face import write_configs
from optimus_fx.storage.pretrained import INDEX, SINGLE, Pretrained

_MOST_FILE_BYTES = 2 << 30
_LEAST_FILE_BYTES = 16 << 20


def full_state_dict(engine: Engine) -> dict[str, Any]:
    """Collective. Empty on all ranks but 0."""
    store, is_first = engine.store, engine.world.rank == 0
    engine.world.agree(store.relink)
    wholes = {}
    for name, parameter in store.parameters.items():
        whole = store.gather(name)
        wholes.update({id(parameter): whole} if is_first else {})

    def whole_of(item: Any) -> Any:
        if id(item) in wholes:
            return wholes[id(item)]
        return item.detach().to("cpu", copy=True) if torch.is_tensor(item) else item

    items = engine.model.state_dict(keep_vars=True).items() if is_first else ()
    return {key: whole_of(item) for key, item in items}


def export(engine: Engine, folder: Path) -> None:
    """Collective. Rank 0 holds one file at a time, and moves them into `folder` once all exist."""
    world, store, state = engine.world, engine.store, engine.state()
    message = f"Cannot export to {folder}"
    files = _files(engine)
    staging: list[Path] = []

    def on_first_rank(action: Any, *args: Any) -> None:
        def act() -> None:
            if world.rank == 0:
                with failing_as(message):
                    action(*args)

        world.agree(act)

    def begin() -> None:
        sources = (one.file.parent for one in store.unread.values() if isinstance(one, Pretrained))
        if folder.resolve() in {source.resolve() for source in sources}:
            raise CheckpointError(f"{message}: some weights are still read from there.")
        folder.mkdir(parents=True, exist_ok=True)
        staging.append(Path(tempfile.mkdtemp(prefix=".export-", dir=folder)))

    def write(file: str, tensors: dict[str, torch.Tensor]) -> None:
        (path := staging[0] / file).touch()
        mode = path.stat().st_mode  # safetensors would leave it for its owner alone
        save_file(tensors, path, {"format": "pt"})
        path.chmod(mode)

    world.agree(store.relink)
    try:
        on_first_rank(begin)
        for file, keys in files.items():
            tensors = {}
            for key in keys:
                name, tensor = state[key]
                whole = store.gather(name) if name else tensor.detach().cpu().contiguous().clone()
                tensors.update({} if world.rank else {key: whole})
            on_first_rank(write, file, tensors)
        on_first_rank(lambda: _describe(engine, files, staging[0]))
        on_first_rank(lambda: _move_in(staging.pop()))  # from here on, it is the only whole export
    finally:
        for own in staging:
            shutil.rmtree(own, ignore_errors=True)


def _sizes(engine: Engine) -> dict[str, int]:
    """By key. Tied weights count once, under their first name, as `from_pretrained` expects."""
    first_keys = {id(item): key for key, (_, item) in reversed(engine.state().items())}
    return {
        key: (engine.store.shapes[name] if name else item.shape).numel() * item.element_size()
        for key, (name, item) in engine.state().items()
        if first_keys[id(item)] == key
    }


def _files(engine: Engine) -> dict[str, list[str]]:
    sizes = _sizes(engine)
    share = sum(sizes.values()) // (2 * engine.world.size)
    limit = min(max(share, _LEAST_FILE_BYTES), _MOST_FILE_BYTES)
    groups: list[list[str]] = [[]]
    held = 0
    for key, size in sizes.items():
        if held and held + size > limit:
            groups.append([])
            held = 0
        groups[-1].append(key)
        held += size
    if len(groups) == 1:
        return {SINGLE: groups[0]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": own for i, own in enumerate(groups, 1)}


def _describe(engine: Engine, files: dict[str, list[str]], staging: Path) -> None:
    sizes, state = _sizes(engine), engine.state()
    if SINGLE not in files:
        weight_map = {key: file for file, keys in files.items() for key in keys}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        (staging / INDEX).write_text(json.dumps(index, indent=2))
    dtypes = Counter(state[key][1].dtype for key in sizes if state[key][0])
    write_configs(engine.model, staging, max(dtypes, key=lambda dtype: dtype.itemsize))


def _move_in(staging: Path) -> None:
    """With the index gone first and back last, no mix of two exports can be loaded."""
    folder = staging.parent
    for old in (folder / INDEX, folder / SINGLE, *folder.glob("model-*-of-*.safetensors")):
        old.unlink(missing_ok=True)
    for file in sorted(staging.iterdir(), key=lambda file: file.name in (INDEX, SINGLE)):
        file.replace(folder / file.name)
    staging.rmdir()
