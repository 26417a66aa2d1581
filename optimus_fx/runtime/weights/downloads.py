"""Downloads the hub models that `weights` names, once for each host."""

import socket
from pathlib import Path

from optimus_fx.errors import CheckpointError
from optimus_fx.runtime.ranks.world import World
from optimus_fx.storage.pretrained import Weights, download, hub_names


def download_on_each_host(weights: Weights | None, world: World) -> dict[str, Path]:
    """Collective. Returns each hub name's folder. A host's first rank downloads; the others wait.

    Hosts that share a cache need no care, since huggingface_hub locks each file that it fetches.
    """

    def request() -> tuple[str, list[str]] | None:
        names = [] if weights is None else hub_names(weights)
        return (socket.gethostname(), names) if names else None

    requests = world.agree(request)
    if not any(requests):
        return {}
    _, names = requests[world.rank] or ("", [])
    first = requests.index(requests[world.rank])
    of_host = world.agree(lambda: {name: download(name) for name in names if world.rank == first})

    def visible() -> dict[str, Path]:
        """Containers may have one host name and separate disks."""
        pairs = of_host[first].items()
        return {name: folder if folder.exists() else download(name) for name, folder in pairs}

    folders = world.agree(visible)
    _check_same_commits(folders)
    return folders[world.rank]


def _check_same_commits(of_ranks: list[dict[str, Path]]) -> None:
    """Each rank reads its own shards, so an older cache on one host would mix two models."""
    commits: dict[str, str] = {}
    for rank, folders in enumerate(of_ranks):
        for name, folder in folders.items():
            if commits.setdefault(name, folder.name) != folder.name:
                raise CheckpointError(
                    f"{name} is at commit {folder.name} on rank {rank}, and at {commits[name]} on "
                    "another. Download it again on every host, or pass a folder."
                )
