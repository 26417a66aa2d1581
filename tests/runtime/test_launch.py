"""Joining under each launcher, and leaving."""

import os
import queue
import socket
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrun import ROOT

import optimus_fx
from optimus_fx import PlanError
from optimus_fx.runtime.ranks import launch
from optimus_fx.runtime.ranks.world import World

SRUN = {"SLURM_STEP_ID": "0", "SLURM_NTASKS": "2", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
MPIRUN = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}


@pytest.mark.parametrize("variables", [SRUN, MPIRUN, {"PMI_SIZE": "4", "PMI_RANK": "0"}])
def test_tasks_that_cannot_find_each_other_do_not_train_alone(variables):
    with mock.patch.dict(os.environ, variables), pytest.raises(PlanError, match="MASTER_ADDR"):
        optimus_fx.compile(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    "variables",
    [
        SRUN | {"WORLD_SIZE": "1"},
        SRUN | {"SLURM_STEP_NUM_TASKS": "1"},
        {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"},  # a batch script
    ],
)
def test_a_single_process_trains_alone(variables):
    with mock.patch.dict(os.environ, variables):
        assert launch.join().size == 1


def test_the_tasks_of_srun_train_together():
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = SRUN | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(server.getsockname()[1])}
    shared |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    shared |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    script = (
        "import runpy, torch.distributed as dist\n"
        "runpy.run_path('tests/standalone_training.py', run_name='__main__')\n"
        "print('rank', dist.get_rank(), 'of', dist.get_world_size())"
    )
    tasks = [
        subprocess.Popen(
            [sys.executable, "-c", script],
            env=os.environ | shared | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        for rank, task in enumerate(tasks):
            assert f"rank {rank} of 2" in task.communicate(timeout=600)[0]
    finally:
        for task in tasks:
            task.kill()


@pytest.mark.parametrize(
    ("local_rank", "visible", "index"), [("0", 1, 0), ("3", 1, 0), ("3", 8, 3)]
)
def test_a_rank_takes_the_gpu_that_it_can_see(local_rank, visible, index, monkeypatch):
    """With `torchrun --virtual-local-rank`, each of a host's ranks sees one."""
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    answers = {"is_available": True, "device_count": visible, "set_device": None}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert launch._device() == torch.device("cuda", index)


def test_only_ranks_that_really_share_a_gpu_are_refused():
    launch.check_gpus([("a", "x"), ("a", "y"), ("b", "x")])
    with pytest.raises(PlanError, match="Ranks 0 and 2 have the same GPU on a"):
        launch.check_gpus([("a", "x"), ("a", "y"), ("a", "x")])


@pytest.mark.parametrize("how", ["at the end", "in mid-step", "by an exception"])
def test_a_rank_that_leaves_nccl_alone_makes_no_collective(how, monkeypatch):
    calls, has_failed = mock.Mock(), how == "by an exception"
    calls.query.return_value = how == "at the end"
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "destroy_process_group", calls.destroy)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: calls)
    monkeypatch.setattr(launch, "abort_process_groups", calls.abort)
    monkeypatch.setattr(launch, "_PARTING_SECONDS", 0.01)
    monkeypatch.setattr(launch, "_DRAINING_SECONDS", 0.01)
    monkeypatch.setattr(sys, "last_value", ValueError() if has_failed else None, raising=False)
    launch._leave("nccl", dist.HashStore(), 2)
    names = list(dict.fromkeys(name for name, *_ in calls.mock_calls))
    assert names == ["query"] * (not has_failed) + ["abort"]


def test_groups_connect_lazily_though_the_user_bound_a_device(monkeypatch):
    default, gpu = dist.ProcessGroup(dist.HashStore(), 0, 2), torch.device("cuda", 0)
    default.bound_device_id = gpu
    monkeypatch.setattr(dist, "group", mock.Mock(WORLD=default))
    monkeypatch.setattr(dist, "new_group", lambda *_: mock.Mock(bound=default.bound_device_id))
    world = World(0, 2, gpu, dist.HashStore())
    world.make_channels()
    assert [group.bound for group in world._groups.values()] == [None] * 4
    assert default.bound_device_id == gpu


def test_the_watchdogs_thread_takes_its_ranks_gpu(monkeypatch):
    taken = queue.Queue()
    monkeypatch.setattr(torch.cuda, "set_device", lambda x: taken.put((x, threading.get_ident())))
    watchdog = World(1, 2, torch.device("cuda", 1), dist.HashStore()).watchdog
    watchdog.start()
    device, thread = taken.get(timeout=60)
    watchdog.stop()
    assert device.index == 1 and thread != threading.get_ident()
