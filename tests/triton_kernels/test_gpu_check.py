"""The smoke mode of `make gpu-check`, so that it still runs when a GPU turns up."""

import json
import os
import re
import subprocess
import sys

import pytest
from torchrun import ROOT

from optimus_fx.api.cli import main

pytest.importorskip("triton")


def test_the_smoke_run_passes_and_the_simulator_loads_its_profile(tmp_path, capsys):
    profile = tmp_path / "profile.toml"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--smoke --profile {profile}"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    for section in ("against Inductor", "against eager", "SMs free", "Equal to eager", "TP=2"):
        assert section in run.stdout
    verdicts = re.findall(r"^\[pass\] ([\w-]+)", run.stdout, re.MULTILINE)
    assert verdicts[0] == "whole-step" and len(verdicts) == 25

    def simulated(*options):
        job = str(ROOT / "examples/jobs/llava-7b.toml")
        assert main(["simulate", job, "--as", "megatron", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)["step_seconds"]

    assert simulated("--profile", str(profile)) > 100 * simulated()


FAULTS = """
import os, time, torch
from benchmarks.gpu_check.fine_tuning import OURS, race, report
from benchmarks.gpu_check.processes import Check, run_checks

def hang(_):
    time.sleep(600)

def one_rank_raises(device):
    assert os.environ["RANK"] == "0", "made up"
    hang(device)

checks = [
    Check("aborts", lambda _: os._exit(134)),
    Check("raises", one_rank_raises, ranks=2),
    Check("passes", print),
    Check("hangs", hang),
]
cpu = torch.device("cpu")
assert run_checks(checks, cpu, time.monotonic() + 4) == ["aborts", "raises", "hangs"]

builders = {
    OURS: lambda: lambda number: (1.0, 0.1),
    "eager": lambda: lambda number: (1.0, 0.2),
    "broken": lambda: lambda number: (1.0, 1 / (2 - number)),
    "stuck": lambda: hang,
}
results = race(builders, cpu, 1, 2, time.monotonic() + 4)
assert report(results, 1)
assert not report(results | {"eager": [(2.0, 0.2)] * 3}, 1)
"""


def test_a_check_or_a_peer_that_fails_or_hangs_is_reported_and_stops_no_other():
    command = [sys.executable, "-u", "-c", FAULTS]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT / 'tests'}"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-4000:]
    for text in ("made up", "[FAIL, out of time] hangs", "broken failed", "stuck ran out", "2.00x"):
        assert text in run.stdout
