"""CPU copies of the model's tensors, which last until the original may have been written to.

Copying off a GPU makes the host wait for all the work that is queued there. A tensor's version
misses writes through `.data` and by collectives, so its memory is also marked as copy-on-write:
PyTorch clears that mark whenever anything asks to write.
"""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from optimus_fx.torch_private import is_unwritten, version_of, watch_for_writes

Tensor = torch.Tensor
_COPIES = "optimus_host_copies"  # an attribute of a storage, so that it goes when the memory does


def download(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def lasting_copy(tensor: Tensor) -> Tensor:
    """Returns the tensor's present values on the CPU. The caller must not change them."""
    if not _can_be_watched(tensor):
        return download(tensor)
    copies = _valid_copies(tensor)
    view = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
    if view not in copies or copies[view][0] != version_of(tensor):
        copies[view] = version_of(tensor), download(tensor)
        setattr(tensor.untyped_storage(), _COPIES, copies)
        watch_for_writes(tensor)
    return copies[view][1]


def _can_be_watched(tensor: Tensor) -> bool:
    """Whether it has a version, and a storage that holds its values, unlike a wrapper's."""
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_plain and tensor.layout == torch.strided and not tensor.is_inference()


def _valid_copies(tensor: Tensor) -> dict[object, tuple[int, Tensor]]:
    """Maps each copied view of the tensor's memory to its version and its copy."""
    return getattr(tensor.untyped_storage(), _COPIES, {}) if is_unwritten(tensor) else {}


@contextlib.contextmanager
def only_reading(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Keeps copies valid around code that writes to none of `tensors`. A Triton kernel takes a
    plain address, which counts as a write."""
    copied = [x for x in tensors if _can_be_watched(x) and _valid_copies(x)]
    yield
    for tensor in copied:
        watch_for_writes(tensor)
