"""The model's own tensors, as a host pass sees them."""

from collections.abc import Mapping

import torch
from torch import nn

from optimus_fx.capture.deferred import Deferred, Memory, Refusal, defer
from optimus_fx.capture.host_copies import download, lasting_copy
from optimus_fx.capture.record import Ref
from optimus_fx.ir.graphs import Weight

Tensor = torch.Tensor


class ModelTensors:
    """The parameters and buffers during one step, with their deferred stand-ins."""

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        weights: Mapping[str, Weight],
        buffers: Mapping[str, Tensor],
        device: torch.device,
    ) -> None:
        self.weights, self.buffers, self._device = weights, buffers, device
        self.refs = {id(buffer): Ref("buffer", name) for name, buffer in buffers.items()}
        self.refs |= {id(param): Ref("parameter", name) for name, param in parameters.items()}
        self.parameters = frozenset(map(id, parameters.values()))
        self.tables = frozenset(id(b) for b in buffers.values() if b.is_floating_point())
        self.stand_ins: dict[Ref, Deferred] = {}
        self._on_host: dict[int, tuple[Tensor, Tensor]] = {}

    def name_of(self, tensor: Tensor) -> str:
        """Returns the name of the buffer that shares `tensor`'s storage, or an empty string."""
        storage = tensor.untyped_storage()
        return next((key for key, b in self.buffers.items() if b.untyped_storage() is storage), "")

    def stand_in(self, tensor: Tensor) -> Deferred | None:
        if (ref := self.refs.get(id(tensor))) is None:
            if tensor.requires_grad or isinstance(tensor, nn.Parameter):
                raise Refusal(
                    f"it reaches a weight of shape {tuple(tensor.shape)} through a plain list, a "
                    "closure or a global, so its gradient would be lost. Register it as an "
                    "nn.Parameter and read it from its module (nn.ModuleList, nn.ParameterList). "
                    "A module that the loss function uses must be in one of its variables by the "
                    "time of compile."
                )
            return None
        if ref not in self.stand_ins:
            like = self.weights[ref.key] if ref.kind == "parameter" else tensor
            meta = torch.empty(like.shape, dtype=like.dtype, device="meta")
            trains = isinstance(like, Weight) and like.trains
            self.stand_ins[ref] = defer(ref, meta, self._device, Memory(False, ref.key), trains)
            self.stand_ins[ref].has_weights = ref.kind == "parameter"
            if ref.kind == "buffer" and (tensor.is_cpu or not tensor.is_floating_point()):
                self.stand_ins[ref].host = self.on_host(tensor)
        return self.stand_ins[ref]

    def on_host(self, tensor: Tensor, is_batch: bool = False) -> Tensor:
        """Returns a CPU copy, which outlasts the step unless it is of the batch. A meta tensor
        becomes ones, as `explain` runs nothing on it."""
        if tensor.is_cpu:
            return tensor
        if id(tensor) not in self._on_host:
            if tensor.is_meta:
                copy = torch.ones_like(tensor, device="cpu")
            else:
                copy = download(tensor) if is_batch else lasting_copy(tensor)
            self._on_host[id(tensor)] = tensor, copy
        return self._on_host[id(tensor)][1]
