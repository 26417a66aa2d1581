"""Tensor parallelism as Megatron-LM does it: four all-reduces a layer.

It has Megatron's tuning too: fused qkv and gate-up weights, the backward all-reduce overlapped with
the weight gradient, and weight gradients accumulated in place.
"""

import itertools

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from benchmarks.harness.contender import Contender, accumulate
from benchmarks.harness.timing import Tuning, fastest
from benchmarks.peers.vocabulary import ShardedEmbedding, sharded_causal_loss
from benchmarks.workloads.llava import Batch, Workload, make_optimizer

# Megatron-LM shards both. The embedding saves no arithmetic for its all-reduce, so try without.
VOCABULARY_SHARDS = (), ("head",), ("head", "embedding")


class _Product(torch.autograd.Function):
    """A column layer sums its input's gradient over the ranks; a row layer sums its output."""

    @staticmethod
    def forward(context, x, weight, bias, is_column):
        context.save_for_backward(x, weight)
        context.is_column = is_column
        if is_column:
            return F.linear(x, weight, bias)
        output = F.linear(x, weight)
        dist.all_reduce(output)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        rows = gradient.flatten(0, -2)
        x_gradient = rows @ weight
        summing = dist.all_reduce(x_gradient, async_op=True) if context.is_column else None
        if weight.grad is None:
            weight.grad = rows.T @ x.flatten(0, -2)
        else:
            weight.grad.addmm_(rows.T, x.flatten(0, -2))
        bias_gradient = rows.sum(0) if context.needs_input_grad[2] else None
        if summing is not None:
            summing.wait()
        return x_gradient.view(x.shape), None, bias_gradient, None


def _own(tensor: torch.Tensor, dim: int) -> torch.Tensor:
    return tensor.detach().chunk(dist.get_world_size(), dim)[dist.get_rank()]


class Column(nn.Module):
    def __init__(self, *layers: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.cat([_own(layer.weight, 0) for layer in layers]))
        biases = [_own(layer.bias, 0) for layer in layers if layer.bias is not None]
        self.bias = nn.Parameter(torch.cat(biases)) if biases else None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Product.apply(x, self.weight, self.bias, True)


class Row(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(_own(layer.weight, 1).contiguous())
        self.bias = layer.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Product.apply(x, self.weight, self.bias, False)


class Attention(nn.Module):
    def __init__(self, whole: nn.Module, output: nn.Linear) -> None:
        super().__init__()
        self.head_width = whole.head_dim
        self.qkv = Column(whole.q_proj, whole.k_proj, whole.v_proj)
        self.output = Row(output)

    def forward(self, hidden_states, position_embeddings=None, **_):
        query, key, value = (
            piece.unflatten(-1, (-1, self.head_width)).transpose(1, 2)
            for piece in self.qkv(hidden_states).chunk(3, -1)
        )
        is_llm = position_embeddings is not None
        if is_llm:
            query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=is_llm)
        return self.output(mixed.transpose(1, 2).flatten(2)), None


class GatedMlp(nn.Module):
    def __init__(self, whole: nn.Module) -> None:
        super().__init__()
        self.gate_up = Column(whole.gate_proj, whole.up_proj)
        self.down = Row(whole.down_proj)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def megatron(workload: Workload, sharded: tuple[str, ...]) -> Contender:
    """`sharded` names what is cut beside the LLM's layers. A slow link may favour less."""
    model, count = workload.model(), len(workload.microbatches)
    for layer in model.model.language_model.layers:
        layer.self_attn = Attention(layer.self_attn, layer.self_attn.o_proj)
        layer.mlp = GatedMlp(layer.mlp)
    for layer in model.model.vision_tower.encoder.layers if "encoder" in sharded else ():
        layer.self_attn = Attention(layer.self_attn, layer.self_attn.out_proj)
        layer.mlp.fc1, layer.mlp.fc2 = Column(layer.mlp.fc1), Row(layer.mlp.fc2)
    if "embedding" in sharded:
        whole = model.get_input_embeddings().weight
        model.set_input_embeddings(ShardedEmbedding(_own(whole, 0).clone()))
    if "head" in sharded:
        model.lm_head = Column(model.lm_head)

    def loss(microbatch: Batch) -> torch.Tensor:
        if "head" not in sharded:
            return model(**microbatch).loss
        inputs = {name: tensor for name, tensor in microbatch.items() if name != "labels"}
        return sharded_causal_loss(model(**inputs).logits, microbatch["labels"])

    return Contender(
        f"Megatron TP of {', '.join(('layers', *sharded))}",
        lambda: accumulate(loss(one) / count for one in workload.microbatches),
        make_optimizer(model.parameters(), workload.learning_rate),
        model.parameters,
    )


def best_megatron(workload: Workload, tuning: Tuning) -> Contender:
    """Microbatches run one after another, so one is enough to tune on."""
    short = workload._replace(microbatches=workload.microbatches[:1])
    choices = itertools.product([(), ("encoder",)], VOCABULARY_SHARDS)
    settings = [encoder + vocabulary for encoder, vocabulary in choices]
    best = fastest(lambda sharded: megatron(short, sharded), settings, 2 * tuning.rounds)
    return megatron(workload, best)
