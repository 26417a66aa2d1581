"""The digits example under the real torchrun, with ranks that die, and on two hosts."""

import re
import subprocess
import sys

import pytest
import torch
import torchrun

from optimus_fx.storage.folders import Folder
from optimus_fx.storage.pointer import hold_current

SCRIPT, OPTIONS = "tests/digits_with_faults.py", ("--steps", "12", "--save-every", "4")


def train(ranks, checkpoint, restarts=0):
    """Each attempt's steps."""
    output = torchrun.run(ranks, SCRIPT, *OPTIONS, "--checkpoint", checkpoint, restarts=restarts)
    taken = re.findall(r"attempt (\d) takes step (\d+)", output)
    return [
        [int(step) for own, step in taken if int(own) == n] for n in range(int(taken[-1][0]) + 1)
    ]


def state_in(checkpoint):
    tensors = Folder(hold_current(checkpoint)).tensors()
    return {k: t.whole() for k, t in tensors.items() if k.startswith(("model.", "optimizer."))}


def weights_in(checkpoint):
    weights = (
        item for key, item in sorted(state_in(checkpoint).items()) if key.startswith("model.")
    )
    return torch.cat([item.flatten() for item in weights])


def test_a_run_whose_ranks_die_ends_with_the_uninterrupted_runs_weights(tmp_path):
    assert train(2, tmp_path / "calm") == [list(range(12))]
    attempts = train(2, tmp_path / "killed", restarts=2)
    assert attempts == [list(range(6)), [4, 5, 6, 7], list(range(4, 12))]
    torch.testing.assert_close(
        *map(state_in, (tmp_path / "killed", tmp_path / "calm")), rtol=0, atol=0
    )
    assert len(list((tmp_path / "killed").glob("state-*"))) == 1

    # On one rank, so with no pipeline.
    fewer, expected = (
        (tmp_path / "calm-at-8").rename(tmp_path / "fewer"),
        weights_in(tmp_path / "calm"),
    )
    distance = (weights_in(fewer) - expected).norm()
    assert train(None, fewer) == [[8, 9, 10, 11]]
    assert (weights_in(fewer) - expected).norm() < 0.01 * distance


@pytest.mark.two_hosts
def test_two_hosts_train_as_one_does_and_name_the_link_between_them(tmp_path):
    def on_two_hosts(ranks, *arguments):
        command = ["tests/two_hosts.sh", sys.executable, str(ranks), *map(str, arguments)]
        done = subprocess.run(
            command, cwd=torchrun.ROOT, capture_output=True, text=True, timeout=900
        )
        assert done.returncode == 0, done.stderr[-8000:]
        return done.stdout

    train(2, tmp_path / "one")
    on_two_hosts(1, SCRIPT, *OPTIONS, "--checkpoint", tmp_path / "two")
    torch.testing.assert_close(*map(state_in, (tmp_path / "two", tmp_path / "one")), rtol=0, atol=0)
    before, after = on_two_hosts(2, "tests/throttled_link.py").split("throttled")
    assert "link between" not in before
    assert set(re.findall(r"link between ranks (\d) and (\d)", after)) == {("0", "2"), ("1", "3")}
