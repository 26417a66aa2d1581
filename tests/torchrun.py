"""Launches a script under the real torchrun, on loopback."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run(ranks, script, *arguments, timeout=1200, restarts=0, python=sys.executable, cwd=None):
    """Its output. With no `ranks`, it runs under plain `python`."""
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--rdzv-backend=c10d"]
    launcher += [
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
        f"--max-restarts={restarts}",
    ]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    if python == sys.executable:  # another one is to import its own copy
        environment["PYTHONPATH"] = str(ROOT)
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [python, *(launcher if ranks else []), ROOT / script, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, cwd=cwd, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # torchrun passes this on to its workers
    assert process.returncode == 0, errors[-8000:]
    return output
