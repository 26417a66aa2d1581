"""One rank's uncaught exception must end the job. Run as a script, this is that job."""

import re
import subprocess
import sys
import time

import torch
from torch import nn

import optimus_fx

_START_SECONDS, _END_SECONDS = 90, 30


class _Model(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).square().mean()


def _output_of_job() -> str:
    """It takes the real launcher, and Python's own handling of the exception."""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, *launcher, "-m", __name__]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        try:
            _, output = job.communicate(timeout=_START_SECONDS + _END_SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()  # torchrun passes this on to its ranks
            _, output = job.communicate()
    assert job.returncode, "the job's status is 0"
    return output


def crash(device: torch.device) -> None:
    """A rank that closes its communicators in good order can wait for the other for ever."""
    output = _output_of_job()
    raised = re.search(r"made up at ([\d.]+)", output)
    assert raised, output[-4000:]
    seconds = time.time() - float(raised[1])
    print(f"The job ended {seconds:.1f} s after the exception.")
    assert seconds < _END_SECONDS


def main() -> None:
    compiled, batch = optimus_fx.compile(_Model(8, 8), optimus_fx.Plan()), {"x": torch.ones(2, 8)}
    compiled.step(batch)
    if compiled.dp_rank == 1:
        raise RuntimeError(f"made up at {time.time()}")
    compiled.step(batch)


if __name__ == "__main__":
    main()
