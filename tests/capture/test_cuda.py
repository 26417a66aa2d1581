"""Tracing and lowering for CUDA. `fake_cuda/cases.py` has the cases that need a fake device."""

import copy
import fcntl
import itertools
import json
import os

import pytest
import torch
from fake_cuda import launch
from fake_cuda.cases import CASES, FAMILIES
from fake_cuda.rules import check_bias
from models import Plain, plain_microbatch
from parity import assert_step_matches
from torch.fx import Graph

import optimus_fx
from optimus_fx.capture import host_copies, weights
from optimus_fx.capture.deferred import Deferred
from optimus_fx.capture.host_copies import lasting_copy, only_reading
from optimus_fx.capture.strides import aligned_bias
from optimus_fx.cost.measure import _whole_bias, can_measure
from optimus_fx.ir.graphs import Source, add_source, aten
from optimus_fx.torch_private import NO_TORCH_FUNCTION, tree_map_only, without_storage


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Runs the selected cases in one process, which the workers of xdist share."""
    if reason := launch.obstacle():
        pytest.skip(reason)
    selected = (item for item in request.session.items if "outcomes" in item.fixturenames)
    names = [item.callspec.params["name"] for item in selected]
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    cache = getattr(request.config, "cache", None)
    with open(folder / "fake_cuda.json", "a+") as shared:
        fcntl.flock(shared, fcntl.LOCK_EX)
        if not shared.seek(0, os.SEEK_END):
            library = launch.build_shim(cache.mkdir("fake_cuda") if cache else folder)
            json.dump(launch.run_cases(library, names, folder), shared)
        shared.seek(0)
        return json.load(shared)


@pytest.mark.parametrize("name", CASES)
def test_on_a_fake_device(name, outcomes):
    if outcomes[name] is not None:
        pytest.fail(outcomes[name], pytrace=False)


def test_any_two_settings_meet_in_all_combinations():
    rows = [row._replace(padding=row.padding != "none") for row in FAMILIES.values()]
    for first, second in itertools.combinations(zip(*rows, strict=True), 2):
        assert len(set(zip(first, second, strict=True))) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("length", [1, 13, 16, 21])
def test_any_bias_is_aligned_without_copying_what_it_broadcasts(length, dtype):
    query = key = torch.empty(2, 3, length, 8, dtype=dtype)
    scores = 2, 3, length, length
    for sizes in itertools.product(*({1, size} for size in scores)):
        dense = torch.randn(sizes).to(dtype)
        shifted = torch.cat([dense.new_zeros(1), dense.flatten()])[1:].view(sizes)
        for bias in (dense, shifted, dense.mT.contiguous().mT, dense.expand(scores)):
            aligned = aligned_bias(bias, query, key)
            check_bias(aligned, query, key)
            assert torch.equal(aligned, dense.expand(scores))
            assert aligned.untyped_storage().nbytes() <= dense[..., 0].nbytes * (length + 8)
            assert aligned_bias(aligned, query, key).data_ptr() == aligned.data_ptr()


def node_for(op, *args, **kwargs):
    graph, names = Graph(), map(str, itertools.count())
    inputs = tree_map_only(
        torch.Tensor, lambda x: add_source(graph, Source("batch", next(names)), x), args
    )
    node = graph.call_function(op, inputs, kwargs)
    node.meta["val"] = op(*args, **kwargs)
    return node


def test_only_kernels_that_take_made_up_inputs_are_timed():
    rows, index = torch.empty(4, 4, device="meta"), torch.empty(4, dtype=torch.long, device="meta")
    valid = [
        node_for(aten.mm.default, rows, rows),
        node_for(aten.silu.default, rows),
        node_for(aten.embedding.default, rows, index),
    ]
    doubtful = [
        node_for(aten.repeat_interleave.Tensor, index, output_size=9),
        node_for(aten.masked_scatter.default, rows, rows.bool(), rows[:1]),
        node_for(aten.linalg_cholesky_ex.default, rows),
        node_for(aten.embedding.default, rows[:0], index),
        node_for(aten.rand_like.default, rows),
    ]
    assert [node for node in valid + doubtful if can_measure(node, torch.device("cuda"))] == valid


def test_attention_is_timed_with_a_bias_that_its_kernel_takes():
    query, bias = (torch.empty(sizes, device="meta") for sizes in ((2, 3, 13, 8), (2, 1, 1, 13)))
    kernel = aten._scaled_dot_product_efficient_attention.default
    node = node_for(kernel, query, query, query, bias, True)
    assert can_measure(node, torch.device("cuda"))
    check_bias(_whole_bias(node, torch.device("cpu")), query, query)


class OffTheHost(torch.Tensor):
    """It passes for a GPU's tensor."""

    __torch_function__ = NO_TORCH_FUNCTION
    is_cpu = False


@pytest.fixture
def downloads(monkeypatch):
    tensors, download = [], host_copies.download
    for module in (host_copies, weights):
        monkeypatch.setattr(module, "download", lambda x: tensors.append(x) or download(x))
    return tensors


class Shuffling(Plain):
    """The host needs its buffers' values: for an index, and for the loss's count."""

    def __init__(self):
        super().__init__(senses=())
        self.blocks = torch.nn.ModuleList()
        self.register_buffer("ids", torch.arange(20))
        self.register_buffer("importance", torch.linspace(1, 2, 20))

    def forward(self, text, labels):
        logits = self.logits(self.ids[text], {})
        return torch.nn.functional.cross_entropy(logits.mT, labels, self.importance)


CHANGES = {
    "in place": lambda model, name, new: getattr(model, name).copy_(new),
    "through a view": lambda model, name, new: getattr(model, name)[:9].copy_(new[:9]),
    "in place through data": lambda model, name, new: getattr(model, name).data.copy_(new),
    "by setting data": lambda model, name, new: setattr(getattr(model, name), "data", new),
    "by replacement": lambda model, name, new: setattr(model, name, new.as_subclass(OffTheHost)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_buffer_leaves_the_device_again_only_once_it_has_changed(change, downloads):
    eager, model, batch = Shuffling(), Shuffling(), plain_microbatch(0, ())
    for name, buffer in list(model.named_buffers()):
        setattr(model, name, buffer.as_subclass(OffTheHost))
    compiled = optimus_fx.compile(model)

    def downloads_of_a_step():
        downloads.clear()
        assert_step_matches(compiled, eager, copy.deepcopy(batch))
        return len(downloads)

    assert [downloads_of_a_step() for _ in range(3)] == [2, 0, 0]
    for name in ("ids", "importance"):
        CHANGES[change](model, name, getattr(eager, name).flip(0))
        getattr(eager, name).copy_(getattr(model, name))
        assert [downloads_of_a_step() for _ in range(2)] == [1, 0]


def test_a_kernel_that_takes_a_buffers_address_within_a_step_leaves_its_copy_valid(downloads):
    buffer = torch.arange(4)
    address = buffer.data_ptr()
    lasting_copy(buffer)
    with only_reading([buffer]):
        assert buffer.data_ptr() == address
    lasting_copy(buffer)
    assert len(downloads) == 1
    buffer.data.add_(1)
    with only_reading([buffer]):
        pass
    assert lasting_copy(buffer).tolist() == [1, 2, 3, 4]


def test_a_step_takes_buffers_of_any_kind():
    wrapper = without_storage(Deferred, torch.empty(2), torch.device("cpu"), False)
    with only_reading([wrapper, torch.eye(2).to_sparse(), torch.empty(2, device="meta")]):
        pass


def test_memory_that_cannot_be_watched_is_copied_each_time():
    values = torch.arange(4).numpy()
    buffer = torch.from_numpy(values)
    lasting_copy(buffer)
    values += 1
    assert lasting_copy(buffer).tolist() == [1, 2, 3, 4]
