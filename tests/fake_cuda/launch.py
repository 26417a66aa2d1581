"""Builds the shim, and runs the cases in a process that has loaded it."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_COMPILER = os.environ.get("CXX", "c++")
_MAIN = (
    "import ctypes, sys; shim = ctypes.CDLL(sys.argv[1]); "
    "from fake_cuda.cases import main; main(shim, sys.argv[2], sys.argv[3:])"
)


def obstacle():
    """Says why there can be no fake device here, or returns None."""
    if torch.version.cuda or torch.version.hip:
        return "a GPU build of torch has its own CUDA hooks, which the shim cannot replace"
    if sys.platform != "linux" or shutil.which(_COMPILER) is None:
        return "the shim needs Linux and a C++ compiler"
    return None


def build_shim(folder):
    """Returns the library, which is kept in `folder` for this source and this torch."""
    source, root = _HERE / "shim.cpp", Path(torch.__file__).parent
    key = hashlib.sha256(f"{source.read_text()}{torch.__version__}{root}".encode()).hexdigest()
    library = folder / f"shim_{key[:16]}.so"
    if not library.exists():
        unfinished = library.with_suffix(f".{os.getpid()}")
        command = [_COMPILER, "-std=c++20", "-shared", "-fPIC", source, "-o", unfinished]
        command += [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
        subprocess.run([*command, "-lc10", "-ltorch_cpu"], check=True, timeout=300)
        unfinished.replace(library)
    return library


def run_cases(library, names, folder):
    """Maps each case's name to its traceback, or to None if it passed."""
    results = folder / "results.json"
    paths = os.pathsep.join(map(str, (_HERE.parent, _HERE.parent.parent)))
    process = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", _MAIN, library, results, *names],
        env={**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=900,
    )
    finished = json.loads(results.read_text()) if results.exists() else {}
    return dict.fromkeys(names, f"The process ended early:\n{process.stderr[-4000:]}") | finished
