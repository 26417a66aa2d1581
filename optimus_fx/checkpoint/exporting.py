"""The model's whole weights, one at a time: for a state dict, or for a Hugging Face folder."""

import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from optimus_fx.checkpoint.gathering import gather_wholes
from optimus_fx.errors import CheckpointError, PlanError
from optimus_fx.runtime.engine import Engine
from optimus_fx.storage import adapters
from optimus_fx.storage.folders import failing_as
from optimus_fx.storage.hugging_face import write_configs
from optimus_fx.storage.pretrained import INDEX, SINGLE, Source, folders_of, indexed_files
from optimus_fx.words import suggest

Tensor = torch.Tensor
_MOST_FILE_BYTES = 2 << 30
_LEAST_FILE_BYTES = 16 << 20


def full_state_dict(engine: Engine) -> dict[str, Any]:
    """Collective. Returns the whole state dict on rank 0, and an empty one elsewhere."""
    engine.world.agree(engine.store.relink)
    state = engine.model.state_dict(keep_vars=True)
    wholes = gather_wholes(engine.world, {id(t): t for t in state.values() if torch.is_tensor(t)})
    return {} if engine.world.rank else {key: wholes.get(id(t), t) for key, t in state.items()}


def export(engine: Engine, folder: Path, path: str, merge: bool, sources: Sequence[Source]) -> None:
    """Collective. Rank 0 writes the module at `path`, and moves its files in once all exist."""
    world, modules = engine.world, dict(engine.model.named_modules())
    message = f"Cannot export to {folder}"
    staging: list[Path] = []

    def on_first_rank(action: Callable[..., object], *args: Any) -> None:
        def act() -> None:
            if world.rank == 0:
                with failing_as(message):
                    action(*args)

        world.agree(act)

    def check() -> tuple[str, bool]:
        engine.store.relink()
        if path not in modules:
            raise PlanError(f"The model has no module {path!r}.{suggest(path, modules)}")
        if merge and not adapters.is_peft_model(modules[path]):
            raise PlanError(f"merge=True needs a PeftModel, and {path or 'the model'} is none.")
        return path, merge

    def begin() -> None:
        if merge or not adapters.has_adapters(modules[path]):
            _check_loses_nothing(engine, folder, path, sources)
        folder.mkdir(parents=True, exist_ok=True)
        staging.append(Path(tempfile.mkdtemp(prefix=".export-", dir=folder)))

    if len(set(world.agree(check))) > 1:
        raise PlanError("Pass export the same `module` and `merge` on every rank.")
    module = modules[path]
    try:
        on_first_rank(begin)
        if adapters.has_adapters(module):
            saved = adapters.saved_ids(module, merge)
            wanted = {id(p): p for p in module.parameters() if p.requires_grad or id(p) in saved}
            wholes = gather_wholes(world, wanted)
            on_first_rank(lambda: adapters.write(module, wholes, saved, merge, staging[0]))
        else:
            files = _files(module, world.size)
            for file, tensors in files.items():
                on_first_rank(_write, staging, file, gather_wholes(world, tensors))
            on_first_rank(lambda: _write_metadata(module, files, staging[0]))
        on_first_rank(lambda: _move_in(staging.pop()))  # from here on, it is the only whole export
    finally:
        for leftover in staging:
            shutil.rmtree(leftover, ignore_errors=True)


def _check_loses_nothing(
    engine: Engine, folder: Path, path: str, sources: Sequence[Source]
) -> None:
    """Refuses a `folder` where whole weights would replace needed files or meet an adapter."""
    message = f"Cannot export to {folder}"
    if (folder / adapters.CONFIG).exists():
        raise CheckpointError(
            f"{message}: from_pretrained would add the adapter there to the new weights. Use "
            "another folder."
        )
    if any(folder.resolve() in folders_of(stored) for stored in engine.store.unread.values()):
        raise CheckpointError(f"{message}: some weights are still read from there.")
    for source in sources:
        if source.folder == folder.resolve() and (source.unused or source.module != path):
            lost = min(source.unused, default=f"the weights of {source.module or 'the model'}")
            raise CheckpointError(
                f"{message}: it holds {lost}, which the export would drop. Use another folder."
            )


def _files(module: nn.Module, ranks: int) -> dict[str, dict[str, Tensor]]:
    """Groups weights into files. Tied ones keep their first name, as `from_pretrained` expects."""
    firsts: dict[int, tuple[str, Tensor]] = {}
    for key, tensor in module.state_dict(keep_vars=True).items():
        if torch.is_tensor(tensor):
            firsts.setdefault(id(tensor), (key, tensor))
    share = sum(tensor.nbytes for _, tensor in firsts.values()) // (2 * ranks)
    limit = min(max(share, _LEAST_FILE_BYTES), _MOST_FILE_BYTES)
    groups: list[dict[str, Tensor]] = [{}]
    held = 0
    for key, tensor in firsts.values():
        if held and held + tensor.nbytes > limit:
            groups.append({})
            held = 0
        groups[-1][key] = tensor
        held += tensor.nbytes
    if len(groups) == 1:
        return {SINGLE: groups[0]}
    return {f"model-{i:05}-of-{len(groups):05}.safetensors": own for i, own in enumerate(groups, 1)}


def _write(staging: list[Path], file: str, tensors: dict[str, Tensor]) -> None:
    (path := staging[0] / file).touch()
    mode = path.stat().st_mode  # safetensors would leave it for its owner alone
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)


def _write_metadata(module: nn.Module, files: dict[str, dict[str, Tensor]], staging: Path) -> None:
    if SINGLE not in files:
        size = sum(tensor.nbytes for tensors in files.values() for tensor in tensors.values())
        weight_map = {key: file for file, keys in files.items() for key in keys}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (staging / INDEX).write_text(json.dumps(index, indent=2))
    dtypes = (parameter.dtype for parameter in module.parameters())
    write_configs(module, staging, max(dtypes, key=lambda d: d.itemsize, default=torch.float32))


def _move_in(staging: Path) -> None:
    """Moves the staged files to their folder. The index goes first and returns last, so no mix of
    two exports can be loaded. An adapter leaves the weights beside it alone."""
    folder = staging.parent
    if (staging / INDEX).exists() or (staging / SINGLE).exists():
        indexed = indexed_files(folder) if (folder / INDEX).exists() else []
        for old in (folder / INDEX, folder / SINGLE, *(x for x in indexed if x.parent == folder)):
            old.unlink(missing_ok=True)
    files = (file for file in staging.rglob("*") if file.is_file())
    for file in sorted(files, key=lambda file: file.name in (INDEX, SINGLE)):
        target = folder / file.relative_to(staging)
        if file.name != adapters.CARD or not target.exists():
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
    shutil.rmtree(staging)
