"""Which of a path's folders is the checkpoint, while several jobs save and load there.

A save writes a new folder, which starts with the pointer's next text inside it. It commits by
moving that file out, in one step. Whoever deletes the file first may remove the folder, which can
then never become the checkpoint. So a whole one always survives, even where locks do not work.
Locks only keep folders that are in use from being removed.
"""

import contextlib
import fcntl
import os
import re
import shutil
import uuid
import weakref
from pathlib import Path

from optimus_fx.errors import CheckpointError

POINTER = "current"  # a file that names the folder of the last complete save
CHECKSUMS = "checksums.json"  # every folder has it from the start, so it also takes the lock
_FOLDER = re.compile("state-[0-9a-f]{32}")
_MOST_TRIES = 100


class Hold:
    """A shared lock on a `folder`, which no save removes while the lock lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        descriptor = os.open(folder / CHECKSUMS, os.O_RDONLY)
        self.release = weakref.finalize(self, _unlock, descriptor, os.getpid())
        if not _lock(descriptor, fcntl.LOCK_SH) or not (folder / CHECKSUMS).exists():
            self.release()
            raise FileNotFoundError(f"a later save has removed {folder}")


def _lock(descriptor: int, kind: int) -> bool:
    """Tries to lock a file. False only if another holds it: some file systems have no locks."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _unlock(descriptor: int, process: int) -> None:
    """Unlocks and closes. Closing alone would not do: a loader's forked workers share the lock."""
    if os.getpid() == process:
        _lock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def is_checkpoint(path: Path) -> bool:
    return (path / POINTER).exists()


def current_folder(path: Path) -> Path:
    if not is_checkpoint(path) and any(path.glob("*.safetensors")):
        raise FileNotFoundError("it holds safetensors, which compile reads as `weights`")
    name = (path / POINTER).read_text(errors="replace").strip()
    if not _FOLDER.fullmatch(name):
        raise CheckpointError(
            f"{path / POINTER} must name a checkpoint's folder beside it, so it is corrupt or a "
            "file of your own. Move it away, or use another path."
        )
    return path / name


def hold_current(path: Path) -> Hold:
    """Holds the current folder, and tries again if another job's save has just replaced it."""
    for _ in range(_MOST_TRIES):
        folder = current_folder(path)
        try:
            return Hold(folder)
        except FileNotFoundError:
            if current_folder(path) == folder:
                raise CheckpointError(f"{folder} is incomplete: it lacks {CHECKSUMS}.") from None
    raise CheckpointError(f"{path} keeps changing. Stop the other job that saves there.")


def new_folder(path: Path) -> Hold:
    """Creates and holds a folder for a save, after removing what unfinished saves have left."""
    path.mkdir(parents=True, exist_ok=True)
    if is_checkpoint(path):
        current_folder(path)  # a file of the user's own must not be replaced
    remove_unused(path)
    name = f"state-{uuid.uuid4().hex}"
    (draft := path / f".{name}").mkdir()
    (draft / CHECKSUMS).touch()
    write_durably(draft / POINTER, name)
    hold = Hold(draft)
    hold.folder = draft.rename(path / name)
    return hold


def point_to(folder: Path) -> None:
    sync(folder)
    try:
        (folder / POINTER).replace(folder.parent / POINTER)
    except FileNotFoundError:
        raise CheckpointError(
            f"Another job that saves to {folder.parent} took this save for an abandoned one."
        ) from None
    sync(folder.parent)


def remove_unused(path: Path) -> None:
    for folder in (entry for entry in path.iterdir() if _FOLDER.fullmatch(entry.name)):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if is_checkpoint(path) and current_folder(path) == folder:
                continue
            if not is_checkpoint(path) and not (folder / POINTER).exists():
                continue  # it is complete, and may be the only one
            if (folder / CHECKSUMS).exists():
                file = stack.enter_context((folder / CHECKSUMS).open("r+"))
                if not _lock(file.fileno(), fcntl.LOCK_EX):
                    continue
            (folder / POINTER).unlink(missing_ok=True)
            if not is_checkpoint(path) or current_folder(path) != folder:
                (folder / CHECKSUMS).unlink(missing_ok=True)
                stack.close()  # NFS cannot remove a folder with an open file
                shutil.rmtree(folder)


def write_durably(file: Path, text: str) -> None:
    file.write_text(text)
    sync(file)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
