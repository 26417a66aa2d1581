"""`weights` as a hub name. A folder stands in for the hub, which no test reaches."""

import fnmatch
import json
import shutil
import threading

import huggingface_hub
import pytest
import torch
from models import Plain
from safetensors.torch import save_file
from threads import run_ranks

from optimus_fx import CheckpointError, CompiledModel, Plan

NAME, COMMIT, INDEX = "someone/plain", "a" * 40, "model.safetensors.index.json"
SHARDS = [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)]
current = threading.local()  # the rank that a thread plays


def write_shards(folder):
    folder.mkdir(parents=True)
    state = Plain().state_dict()
    files = {key: SHARDS[index % 2] for index, key in enumerate(state)}
    for shard in SHARDS:
        save_file({key: state[key] for key in state if files[key] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    (folder / "model-unlisted.safetensors").write_text("not to be read")
    return folder


class Hub:
    """Two ranks form a host."""

    def __init__(self, root):
        self.root, self.files = root, write_shards(root / "hub")
        self.callers, self.shares_cache = set(), False
        self.commits = {}  # by rank; None if its download fails

    def download(self, name, revision, allow_patterns):
        self.callers.add(current.rank)
        if (commit := revision or self.commits.get(current.rank, COMMIT)) is None:
            raise OSError("the connection was reset")
        folder = self.root / f"cache {0 if self.shares_cache else current.rank // 2}" / commit
        folder.mkdir(parents=True, exist_ok=True)
        for file in self.files.iterdir():
            if any(fnmatch.fnmatchcase(file.name, pattern) for pattern in allow_patterns):
                shutil.copy2(file, folder)
        return str(folder)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.download)
    monkeypatch.setattr("socket.gethostname", lambda: f"host {current.rank // 2}")
    return hub


def outcomes(weights, ranks=4):
    """Returns each rank's state dict, or its error."""

    def run(world):
        current.rank = world.rank
        try:
            return CompiledModel(Plain().to("meta"), Plan(), world, None, weights).full_state_dict()
        except CheckpointError as error:
            return error

    return run_ranks(ranks, run)


@pytest.mark.parametrize("shares_cache", [False, True])
def test_one_rank_of_each_host_downloads_what_the_index_lists(hub, tmp_path, shares_cache):
    hub.shares_cache = shares_cache
    torch.testing.assert_close(outcomes(NAME)[0], Plain().state_dict())
    assert hub.callers == {0, 2}
    assert {file.name for file in tmp_path.glob("cache */*/*")} == {INDEX, *SHARDS}


@pytest.mark.parametrize(("commit", "text"), [(None, "was reset"), ("b" * 40, "is at commit")])
def test_a_failed_or_different_download_on_one_host_is_raised_on_every_rank(hub, commit, text):
    hub.commits[2] = commit
    assert all(text in str(error) for error in outcomes(NAME))


def test_a_shard_that_the_hub_lacks_is_named_on_every_rank(hub):
    (hub.files / SHARDS[1]).unlink()
    assert all(SHARDS[1] in str(error) for error in outcomes(NAME))


def test_a_local_folder_with_such_shards_needs_no_hub(hub):
    torch.testing.assert_close(outcomes(str(hub.files))[0], Plain().state_dict())
    assert not hub.callers


def test_a_filled_cache_serves_offline(tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--plain"
    write_shards(repository / "snapshots" / COMMIT)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(outcomes(NAME, ranks=2)[0], Plain().state_dict())
    assert all("does not exist" in str(error) for error in outcomes("someone/other", ranks=2))
