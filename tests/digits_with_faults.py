"""Runs the digits example reproducibly. If torchrun may restart it, a rank is killed in mid-step,
and after the restart, in mid-save."""

import os
import runpy
import shutil
import signal
import sys
from pathlib import Path

import torch

from optimus_fx import CompiledModel
from optimus_fx.runtime.ranks.world import World
from optimus_fx.storage import folders

ATTEMPT = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
IS_VICTIM = os.environ.get("RANK") == "1" and os.environ["TORCHELASTIC_MAX_RESTARTS"] != "0"
CHECKPOINT = Path(sys.argv[sys.argv.index("--checkpoint") + 1])

step, send, write, steps = CompiledModel.step, World.send, folders.write, []


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def counted_step(compiled, batch):
    compiled.wait_for_save()
    steps.append(compiled._engine.steps_run)
    if os.environ.get("RANK", "0") == "0":
        print(f"attempt {ATTEMPT} takes step {steps[-1]}", flush=True)
        if steps[-1] == 8:
            shutil.copytree(CHECKPOINT, f"{CHECKPOINT}-at-8", dirs_exist_ok=True)
    return step(compiled, batch)


def send_or_die(*args):
    if IS_VICTIM and ATTEMPT == 0 and steps[-1] == 5:
        die()
    return send(*args)


def write_or_die(folder, *args):
    written = write(folder, *args)
    if IS_VICTIM and ATTEMPT == 1:
        for name, (size, _) in written.files.items():
            os.truncate(folder / name, size // 2)
        die()
    return written


CompiledModel.step, World.send, folders.write = counted_step, send_or_die, write_or_die
torch.use_deterministic_algorithms(True)
runpy.run_path(str(Path(__file__).parent.parent / "examples" / "digits.py"), run_name="__main__")
