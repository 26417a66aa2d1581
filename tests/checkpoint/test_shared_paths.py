"""Jobs that save and load at one path at the same time. Each job is a thread with its own model."""

import errno
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import save_file
from torch import nn

import optimus_fx
from optimus_fx import CheckpointError
from optimus_fx.storage import pointer

ROUNDS = 25


def job(number):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4)))
    for own in model.parameters():
        nn.init.constant_(own, number)
    return optimus_fx.compile(model)


def values(compiled):
    return {
        number for own in compiled.full_state_dict().values() for number in own.flatten().tolist()
    }


def no_locks(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


@pytest.mark.parametrize("has_locks", [True, False])
def test_of_two_jobs_saves_one_always_survives(tmp_path, monkeypatch, has_locks):
    if not has_locks:
        monkeypatch.setattr(pointer.fcntl, "flock", no_locks)
    jobs, reader, together = [job(1), job(2)], job(0), threading.Barrier(2)
    jobs[0].save(tmp_path, extra=1)

    def save(number):
        together.wait()
        jobs[number - 1].save(tmp_path, extra=number)

    with ThreadPoolExecutor(2) as pool:
        for _ in range(ROUNDS):
            errors = [own.exception() for own in [pool.submit(save, n) for n in (1, 2)]]
            assert all(x is None or (not has_locks and type(x) is CheckpointError) for x in errors)
            assert {reader.load(tmp_path)} == values(reader)
    jobs[0].save(tmp_path)
    assert len(list(tmp_path.glob("state-*"))) == 1


def test_a_load_beside_another_jobs_saves_is_whole(tmp_path):
    jobs, reader = [job(1), job(2)], job(0)
    jobs[0].save(tmp_path, extra=1)
    with ThreadPoolExecutor(1) as pool:
        saves = [pool.submit(jobs[n % 2].save, tmp_path, extra=n % 2 + 1) for n in range(ROUNDS)]
        while not saves[-1].done():
            assert {reader.load(tmp_path)} == values(reader)
    assert not any(own.exception() for own in saves)


def test_a_meta_model_reads_what_it_loaded_whatever_is_saved_later(tmp_path):
    save_file(job(0).full_state_dict(), tmp_path / "model.safetensors")
    job(1).save(tmp_path / "run")
    reader = optimus_fx.compile(job(0)._engine.model.to("meta"), weights=tmp_path)
    reader.load(tmp_path / "run")
    job(2).save(tmp_path / "run")
    assert values(reader) == {1}


def test_a_file_named_current_stays_if_it_is_the_users(tmp_path):
    (tmp_path / "current").write_text("mine")
    with pytest.raises(CheckpointError, match="a file of your own"):
        job(0).save(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_a_background_save_that_fails_unheard_sets_the_exit_status(tmp_path):
    script = (
        "import sys, torch, optimus_fx\n"
        "optimus_fx.storage.folders.write = lambda *_: open('/dev/full', 'wb', 0).write(b'x')\n"
        "optimus_fx.compile(torch.nn.Linear(2, 2)).save(sys.argv[1], background=True)\n"
    )
    ended = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert ended.returncode == 1 and "No space left" in ended.stderr
