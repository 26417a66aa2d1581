"""The package declares what it imports, and works without what is optional."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

from torchrun import ROOT

WITHOUT_OPTIONAL_PACKAGES = """
import runpy, sys
sys.modules.update(transformers=None, triton=None)  # importing either now fails
runpy.run_path("tests/standalone_training.py", run_name="__main__")
"""


def modules_needed_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, level=0):
                yield module
            case ast.Call(func=ast.Attribute(attr="numpy")):  # torch imports it for this
                yield "numpy"


def test_every_module_that_the_package_needs_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + extras["transformers"] + extras["train"]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    paths = (ROOT / "optimus_fx").rglob("*.py")
    modules = {name.partition(".")[0] for path in paths for name in modules_needed_by(path)}
    modules -= {"optimus_fx", *sys.stdlib_module_names}
    providers = packages_distributions()
    assert "torch" in modules
    assert {name for name in modules if declared.isdisjoint(providers.get(name, [name]))} == set()


def test_it_trains_without_transformers_and_triton():
    command = [sys.executable, "-c", WITHOUT_OPTIONAL_PACKAGES]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0, run.stderr[-8000:]
    assert "Trained with" in run.stdout
