"""The package as a user gets it: from a wheel or a git URL, and used away from the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
import torchrun
from torchrun import ROOT

pytestmark = pytest.mark.install

PIP = sys.executable, "-m", "pip"


class Installation(NamedTuple):
    python: Path
    package: Path


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1200
    )
    assert result.returncode == 0, result.stderr[-8000:]
    return result.stdout


def wheel(folder):
    """Of the working tree. It is built in a copy, where no earlier build's files can get in."""
    source = folder / "source"
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    run(*PIP, "wheel", "--no-deps", source, cwd=folder)
    [built] = folder.glob("*.whl")
    return built


def git_url(folder):
    """Of the latest commit, which so must hold every file that is needed."""
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module", params=[wheel, git_url])
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    run(*PIP, "--python", python, "install", "--no-deps", request.param(folder), cwd=folder)
    [packages] = folder.glob("venv/lib/*/site-packages")
    # Borrows the dependencies. Python does not run the .pth files of folders added this way, so
    # the editable install of the checkout stays out of reach.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return Installation(python, packages / "optimus_fx")


def test_every_module_ships_and_so_does_py_typed(installed):
    def modules_in(package):
        return {path.relative_to(package) for path in package.rglob("*.py")}

    assert modules_in(installed.package) == modules_in(ROOT / "optimus_fx")
    assert (installed.package / "py.typed").is_file()


def test_the_installed_copy_trains_on_two_ranks(installed, tmp_path):
    script = shutil.copy(ROOT / "tests/standalone_training.py", tmp_path)
    output = torchrun.run(2, script, python=installed.python, cwd=tmp_path)
    assert output.count(f"Trained with {installed.package / '__init__.py'}\n") == 2


def test_the_command_simulates_a_job(installed, tmp_path):
    job = shutil.copy(ROOT / "examples/jobs/weak-64.toml", tmp_path)
    command = installed.python.with_name("optimus-fx")
    output = run(command, "simulate", job, "--json", "--timeline", "step.png", cwd=tmp_path)
    assert json.loads(output)["step_seconds"] > 0
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")
