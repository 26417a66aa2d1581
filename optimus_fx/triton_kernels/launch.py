"""Runs a kernel compiled on a GPU and interpreted on a CPU, with no environment variable."""

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from optimus_fx.torch_private import FakeTensor
from optimus_fx.triton_kernels.tuning import Config, fastest

Tensor = torch.Tensor

# `tl.sum`, `tl.max`, `tl.cdiv` and `tl.zeros` are fixed as compiled or interpreted when Triton is
# first imported, so kernels use built-ins such as `tl.reduce(x, axis, ADD)`, which work both ways.
ADD = tl.standard._sum_combine
MAX = tl.standard._elementwise_max

EVERYTHING = slice(None)

# Triton 3.9 warns that it will stop fusing multiplies with adds unless it is asked to.
GPU_OPTIONS = {"enable_fp_fusion": True}


class Kernel:
    """Replaces `triton.jit`, for kernels and for the functions that they call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._tuned: dict[Hashable, Config] = {}

    def __call__(self, *args: Any) -> Any:
        raise TypeError(f"{self._function.__name__} can only be called by a kernel, or launched")

    @functools.cached_property
    def compiled(self) -> Any:
        return triton.JITFunction(self._calling(lambda helper: helper.compiled))

    @functools.cached_property
    def interpreted(self) -> Any:
        from triton.runtime.interpreter import InterpretedFunction  # needs numpy; a GPU does not

        return InterpretedFunction(self._calling(lambda helper: helper.interpreted.rewrite()))

    def _calling(self, form: Callable[["Kernel"], Any]) -> Callable[..., Any]:
        """Copies the function so that it calls this `form` of its helpers."""
        function = self._function
        names = dict(function.__globals__)
        for name in function.__code__.co_names:
            if isinstance(names.get(name), Kernel):
                names[name] = form(names[name])
        copy = types.FunctionType(function.__code__, names)
        copy.__annotations__ = function.__annotations__
        return copy

    def launch(self, like: Tensor, programs: int, *args: Any, **options: Any) -> None:
        """Launches `programs` programs on the device of `like`, which is any of the inputs."""
        if not programs or has_no_data(like):
            return
        if like.is_cuda:
            with torch.cuda.device(like.device):
                self.compiled[programs,](*args, **options, **GPU_OPTIONS)
        elif like.dtype == torch.bfloat16:
            raise TypeError("Triton's interpreter is wrong in bfloat16. Use float32 or float16.")
        else:
            self.interpreted[programs,](*args, **options)

    def launch_tuned(
        self,
        like: Tensor,
        programs: Callable[[Config], int],
        *args: Any,
        configs: Sequence[Config],
        problem: Hashable,
        updates: Tensor | None = None,
        **options: Any,
    ) -> None:
        """Launches with the fastest of `configs` for this kind of `problem`. Tuning launches many
        times, so it restores the tensor that the kernel `updates`."""

        def launch(config: Config) -> None:
            self.launch(like, programs(config), *args, **options, **config)

        if len(configs) == 1 or has_no_data(like):
            return launch(configs[0])
        key = like.device, like.dtype, problem, *options.values()
        if key not in self._tuned:
            self._tuned[key] = fastest(launch, configs, like.device, updates)
        launch(self._tuned[key])


@Kernel
def blocks_of(count, size):  # type: ignore[no-untyped-def]
    return (count + size - 1) // size


def has_no_data(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def index_type(*tensors: Tensor | None) -> Any:
    """Returns the offsets' type: 32 bits wherever they reach, as those take fewer registers."""
    is_large = any(
        tensor.untyped_storage().nbytes() >= 2**31 * tensor.itemsize
        for tensor in tensors
        if tensor is not None
    )
    return tl.int64 if is_large else tl.int32


def precision(like: Tensor) -> str:
    """Follows PyTorch's TF32 setting, since Triton's own default for float32 is always TF32."""
    allows_tf32 = like.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allows_tf32 and like.dtype == torch.float32 else "ieee"


def as_rows(tensor: Tensor) -> Tensor:
    """A contiguous matrix whose rows are the last dimension."""
    return tensor.reshape(-1, tensor.shape[-1]).contiguous()


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
