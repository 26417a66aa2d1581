"""The smoke mode of `make gpu-check`, so that it still runs when a GPU turns up."""

import json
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

    def simulated(*options):
        job = str(ROOT / "examples/jobs/llava-7b.toml")
        assert main(["simulate", job, "--as", "megatron", "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)["step_seconds"]

    assert simulated("--profile", str(profile)) > 100 * simulated()
