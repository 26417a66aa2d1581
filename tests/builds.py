"""Builds kernels for a GPU that is not there, specialised exactly as a launch would have them."""

import contextlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from optimus_fx.triton_kernels import devices
from optimus_fx.triton_kernels.launch import GPU_OPTIONS, Kernel

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}  # the most for one block


class Build(NamedTuple):
    name: str
    registers: int
    spilled: int
    shared: int
    assembly: str


@contextlib.contextmanager
def building(capability, every_config=False):
    """Launches on meta tensors build their kernel, and add it to the list that this gives."""
    builds = []
    driver = mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    driver.get_current_device.return_value = capability  # JITFunction keeps builds by device

    def build(kernel, like, programs, *args, **options):
        built = kernel.compiled.warmup(*args, grid=(programs,), **options, **GPU_OPTIONS)
        builds.append(_inspect(built))

    def build_each(kernel, like, programs, *args, configs, problem, updates=None, **options):
        for config in configs if every_config else configs[:1]:
            build(kernel, like, programs(config), *args, **options, **config)

    with (
        mock.patch.object(type(triton.runtime.driver), "active", driver),
        mock.patch.object(devices, "describe", lambda _: devices.Device(capability, 108)),
        mock.patch.multiple(Kernel, launch=build, launch_tuned=build_each),
    ):
        yield builds


def _inspect(built):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Build(built.name, registers, stack, built.metadata.shared, built.asm["ptx"])
