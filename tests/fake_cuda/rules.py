"""What CUDA's kernels ask of their arguments, and which calls make the host wait."""

import torch

from optimus_fx.ir.graphs import (
    aten,
    is_layer,
    is_opaque,
    is_source,
    is_triton,
    source,
    value,
)
from optimus_fx.ir.sizes import evaluate, resized
from optimus_fx.passes.conversions import TP_RANK
from optimus_fx.passes.experts import LOADS
from optimus_fx.passes.segment import SEED, SIZES, reseed
from optimus_fx.torch_private import (
    FakeTensorMode,
    TorchDispatchMode,
    named_arguments,
    outside_tracing,
    tree_leaves,
    tree_map_only,
)

# Each reads a value or a size back from the device, in its forward or its backward.
_WAITING = {
    *("_local_scalar_dense", "nonzero", "masked_select", "masked_scatter_backward", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "equal", "is_nonzero", "one_hot"),
}
_INDEXING = "index", "index_put", "index_put_"


def check_bias(bias, query, key):
    """The checks of `attention.cu`, `kernel_forward.h` and their backward twins."""
    alignment = 16 // bias.element_size()
    assert bias.dtype == query.dtype
    assert bias.shape == (*query.shape[:3], key.shape[2]), "attn_bias: wrong shape"
    assert bias.stride(3) == 1, "attn_bias: last dimension must be contiguous"
    assert bias.storage_offset() % alignment == 0, "attn_bias_ptr is not correctly aligned"
    for size, stride in zip(bias.shape[:3], bias.stride(), strict=False):
        assert size <= 1 or stride % alignment == 0, "attn_bias is not correctly aligned"


def _check_efficient_attention(given):
    tensors = query, key, _ = given["query"], given["key"], given["value"]
    assert query.shape[:2] == key.shape[:2]
    for tensor in tensors:
        assert tensor.stride(3) == 1
        assert tensor.shape[3] * tensor.element_size() % 16 == 0
    if given["attn_bias"] is not None:
        check_bias(given["attn_bias"], query, key)


def _check_does_not_wait(op, given):
    name = op.overloadpacket.__name__
    assert name not in _WAITING, f"{op} waits for the device"
    assert op is not aten.repeat_interleave.Tensor or given["output_size"] is not None
    if name in _INDEXING:
        kinds = {index.dtype for index in given["indices"] if index is not None}
        assert kinds.isdisjoint((torch.bool, torch.uint8)), f"{op} counts a mask"


class _Checking(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        given = named_arguments(op, args, kwargs or {})
        _check_does_not_wait(op, given)
        if "efficient_attention" in op.name():
            _check_efficient_attention(given)
        output = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((given, output)) if torch.is_tensor(leaf)]
        assert {tensor.device for tensor in tensors} <= {self.device, torch.device("cpu")}
        if op is aten._to_copy.default and output.device != args[0].device:
            assert output.is_cuda and given["non_blocking"], "a copy between devices blocks"
        elif any(tensor.is_cuda for tensor in tensors):
            # A kernel takes a CPU number by value, but a CPU tensor must be copied first.
            is_number = torch.Tag.pointwise in op.tags
            on_host = [x for x in tensors if x.is_cpu and (x.dim() or not is_number)]
            assert not on_host, f"{op} takes a CPU tensor"
        return output


class _OnFakeTensors(torch.fx.Interpreter):
    """Takes the `results` of the nodes that need a real device as given."""

    def __init__(self, module, results):
        super().__init__(module)
        self._results = iter(results)

    def run_node(self, node):
        if node.target is reseed:
            return None
        return next(self._results) if _needs_device(node) else super().run_node(node)


def _needs_device(node):
    return is_opaque(node) or is_triton(node)


def run_checked(body, sizes, constants, device):
    """Runs the segments' modules on fake tensors, and checks each operator's real arguments."""
    mode, values = FakeTensorMode(), {}

    def made_up(node):
        if node.op == "placeholder" and source(node) == SIZES:
            return sizes
        if node.op == "placeholder" and source(node) in (SEED, TP_RANK):
            return 1
        if node.op == "placeholder" and source(node) == LOADS:
            return []
        if is_source(node, "constant"):
            return mode.from_tensor(constants[source(node).name])
        with outside_tracing():
            likes = resized(value(node), lambda size: evaluate(size, sizes))
        return tree_map_only(
            torch.Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device=device), likes
        )

    for segment in body.segments:
        if segment.collective or is_layer(segment.nodes[0]):
            continue
        module = segment.module(device, inductor=False)
        with mode, torch.no_grad():
            inputs = [values[node] if node in values else made_up(node) for node in segment.inputs]
            results = [made_up(node) for node in segment.nodes if _needs_device(node)]
            with _Checking(device):
                outputs = _OnFakeTensors(module, results).run(*inputs)
        values.update(zip(segment.outputs, outputs, strict=True))
