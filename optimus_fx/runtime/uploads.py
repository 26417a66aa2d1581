"""Copies a microbatch's tensors to the GPU on a stream of their own, ahead of their first use."""

from collections.abc import Mapping
from typing import Any

import torch

Tensor = torch.Tensor


class Uploader:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, tensors: Mapping[str, Tensor]) -> Any:
        """Returns the tensors by name. Neither the host nor the device waits until one is read."""
        if self._stream is None:
            return {name: tensor.cpu() for name, tensor in tensors.items()}
        with torch.cuda.stream(self._stream):
            moved = {name: self._copy(tensor) for name, tensor in tensors.items()}
            return _Arriving(moved, self._stream.record_event())

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor.device == self._device:
            return tensor
        # Only a copy from pinned memory returns at once. The loader may refill its own buffers.
        on_host = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)
        moved = on_host.to(self._device, non_blocking=True)
        if tensor.dim() == 1 and not tensor.is_floating_point():
            moved.on_host = on_host  # type: ignore[attr-defined]  # attention reads its windows there
        return moved


class _Arriving:
    def __init__(self, tensors: dict[str, Tensor], event: Any) -> None:
        self._tensors, self._event = tensors, event

    def __getitem__(self, name: str) -> Tensor:
        stream, tensor = torch.cuda.current_stream(), self._tensors[name]
        stream.wait_event(self._event)
        tensor.record_stream(stream)  # or the next step's upload could take its memory too soon
        return tensor
