"""The kernels and collectives of a transformer layer on one rank, as Megatron-LM runs it in bf16.

Sizes of saved activations follow Korthikanti et al. (arXiv 2205.05198), section 4.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Literal

from optimus_fx.cost import formulas
from optimus_fx.cost.hardware import Cluster, Slicing
from optimus_fx.simulator.job import Transformer

_BF16, _FP32 = 2, 4
_TILE = 256 * 128  # outputs of a matrix product that one multiprocessor computes at a time


@dataclass(frozen=True)
class Kernel:
    """A "light" kernel is bound by memory. A "side" collective gathers a weight gradient's input
    again, and only that kernel, which has `gathers_again`, waits for it."""

    label: str
    kind: Literal["light", "heavy", "weights", "collective", "side"]
    seconds: float
    kept: int = 0
    slicing: Slicing = field(default_factory=Slicing)
    gathers_again: bool = False


@dataclass(frozen=True, eq=False)
class Layer:
    """`output_bytes` is what a rank passes on to the next stage."""

    forward: tuple[Kernel, ...]
    backward: tuple[Kernel, ...]
    parameters: int
    output_bytes: int
    is_frozen: bool = False

    def __add__(self, later: "Layer") -> "Layer":
        kernels = self.forward + later.forward, later.backward + self.backward
        parameters = self.parameters + later.parameters
        return Layer(*kernels, parameters, later.output_bytes, self.is_frozen)

    @functools.cached_property
    def seconds(self) -> float:
        return sum(one.seconds for one in self.forward + self.backward if one.kind != "side")


@dataclass(frozen=True)
class Settings:
    """All that a layer's cost depends on, besides its shape."""

    cluster: Cluster
    tp: int
    microbatch: int
    sequence_parallel: bool
    recompute: str


@functools.lru_cache(maxsize=4096)
def layers_of(shape: Transformer, settings: Settings, llm_hidden: int) -> tuple[Layer, ...]:
    """The embedding joins the first layer. The head, or an encoder's projector, joins the last."""
    builder = _Builder(shape, settings)
    layers = [builder.layer()] * shape.layers
    if shape.vocab:
        layers[0] = builder.embedding() + layers[0]
    layers[-1] += builder.head() if shape.vocab else builder.projector(llm_hidden)
    return tuple(layers)


class _Builder:
    def __init__(self, shape: Transformer, settings: Settings) -> None:
        self._shape, self._settings, self._tp = shape, settings, settings.tp
        self._hardware = settings.cluster.hardware(1, settings.tp)
        self._tokens = settings.microbatch * shape.tokens
        self._is_scattered = settings.sequence_parallel and settings.tp > 1
        self._whole = _BF16 * self._tokens * shape.hidden  # bytes of the residual stream
        self._own = self._whole // self._tp if self._is_scattered else self._whole

    def layer(self) -> Layer:
        shape = self._shape
        inner = _BF16 * self._tokens * shape.mlp // self._tp
        activation = Layer(
            (self._light("activation", (2 + shape.gated) * inner, kept=(1 + shape.gated) * inner),),
            (self._light("activation", (3 + 2 * shape.gated) * inner, -(1 + shape.gated) * inner),),
            0,
            inner,
        )
        whole = (
            self._norm()
            + self._column_parallel("qkv", shape.hidden + 2 * shape.kv_width)
            + self._attention()
            + self._row_parallel("projection", shape.hidden)
            + self._norm()
            + self._column_parallel("mlp up", (1 + shape.gated) * shape.mlp)
            + activation
            + self._row_parallel("mlp down", shape.mlp)
        )
        if self._settings.recompute == "full":
            again = (replace(whole.forward[0], kept=whole.forward[0].kept - self._own),)
            forward = _keeping(whole.forward, self._own)
            whole = replace(
                whole, forward=forward, backward=again + whole.forward[1:] + whole.backward
            )
        return self._finished(whole)

    def embedding(self) -> Layer:
        lookup = self._light("embedding", 2 * self._whole)
        gradient = replace(self._light("embedding", 5 * self._whole), kind="weights")
        parameters = self._shape.vocab * self._shape.hidden // self._tp
        backward = (self._light("dropout", 2.5 * self._own), *self._gather(), gradient)
        return self._finished(Layer((lookup, *self._reduce()), backward, parameters, self._own))

    def head(self) -> Layer:
        logits = self._tokens * self._shape.vocab // self._tp
        loss = Layer(
            (self._light("loss", (_BF16 + 7 * _FP32) * logits, kept=_FP32 * logits),),
            (self._light("loss", (_BF16 + 3 * _FP32) * logits, kept=-_FP32 * logits),),
            0,
            0,
        )
        return self._finished(
            self._norm() + self._column_parallel("head", self._shape.vocab) + loss
        )

    def projector(self, width: int) -> Layer:
        whole = self._norm() + self._column_parallel("projector", width)
        return self._finished(replace(whole, output_bytes=_BF16 * self._tokens * width))

    def _finished(self, layer: Layer) -> Layer:
        if not self._shape.frozen:
            return layer
        return replace(layer, forward=_keeping(layer.forward, 0), backward=(), is_frozen=True)

    def _light(self, label: str, nbytes: float, kept: int = 0) -> Kernel:
        return Kernel(label, "light", self._hardware.kernel_seconds(0, nbytes), kept)

    def _norm(self) -> Layer:
        """It keeps its input. Backward also sums its weights' gradients and the residual's."""
        forward = self._light("norm", 2 * self._own, kept=self._own)
        return Layer((forward,), (self._light("norm", 8 * self._own, -self._own),), 0, self._own)

    def _collective(self, label: str) -> tuple[Kernel, ...]:
        link = self._hardware.links.tensor
        time = link.all_reduce_seconds if label == "all-reduce" else link.gather_seconds
        return (Kernel(label, "collective", time(self._whole, self._tp)),) * (self._tp > 1)

    def _gather(self) -> tuple[Kernel, ...]:
        return self._collective("all-gather") if self._is_scattered else ()

    def _reduce(self) -> tuple[Kernel, ...]:
        return self._collective("reduce-scatter" if self._is_scattered else "all-reduce")

    def _products(self, label: str, inputs: int, outputs: int) -> tuple[Kernel, ...]:
        """A linear layer's product, its input's gradient and its weight's."""
        activations = _BF16 * self._tokens * (inputs + outputs)
        # On average, half of the last wave of tiles is empty.
        idle = self._settings.cluster.multiprocessors * _TILE / 2

        def kernel(kind: Literal["heavy", "weights"], inner: int, weight_bytes: int) -> Kernel:
            results = self._tokens * inputs * outputs / inner
            flops = formulas.PRODUCT_FLOPS(outputs=results + idle, inner=inner)
            seconds = self._hardware.kernel_seconds(flops, activations + weight_bytes)
            slicing = self._hardware.slicing(seconds, self._tokens, weight_bytes)
            return Kernel(label, kind, seconds, slicing=slicing)

        weights = inputs * outputs
        return (
            kernel("heavy", inputs, _BF16 * weights),
            kernel("heavy", outputs, _BF16 * weights),
            kernel("weights", self._tokens, 2 * _FP32 * weights),
        )

    def _column_parallel(self, label: str, width: int) -> Layer:
        """Its weight gradient overlaps the reduction of its input's gradient."""
        product, gradient, weights = self._products(label, self._shape.hidden, width // self._tp)
        output = _BF16 * self._tokens * width // self._tp
        again = tuple(replace(one, kind="side") for one in self._gather())
        held = output + self._whole - self._own
        backward = (
            *again,
            replace(gradient, kept=held),
            *self._reduce(),
            replace(weights, kept=-held - self._own, gathers_again=bool(again)),
        )
        forward = (*self._gather(), replace(product, kept=self._own))
        return Layer(forward, backward, self._shape.hidden * width // self._tp, output)

    def _row_parallel(self, label: str, width: int) -> Layer:
        """With the dropout and the residual sum that follow it."""
        product, gradient, weights = self._products(label, width // self._tp, self._shape.hidden)
        saved, mask = _BF16 * self._tokens * width // self._tp, self._own // _BF16
        forward = (
            replace(product, kept=saved),
            *self._reduce(),
            self._light("dropout and sum", 3 * self._own + mask, kept=mask),
        )
        backward = (
            self._light("dropout", 3 * self._own + mask, kept=-mask),
            *self._gather(),
            replace(gradient, kept=self._whole),
            replace(weights, kept=-saved - self._whole),
        )
        return Layer(forward, backward, self._shape.hidden * width // self._tp, self._own)

    def _attention(self) -> Layer:
        shape, cluster = self._shape, self._settings.cluster
        heads = self._settings.microbatch * shape.heads // self._tp
        sizes = {"heads": heads, "queries": shape.tokens, "keys": shape.tokens}
        sizes["width"] = shape.hidden // shape.heads
        qkv = _BF16 * self._tokens * (shape.hidden + 2 * shape.kv_width) // self._tp
        if shape.attention == "flash":
            fused = replace(
                self._hardware, flop_rate=cluster.peak_flops * cluster.attention_efficiency
            )
            visible = 0.5 if shape.vocab else 1.0
            forward = fused.kernel_seconds(formulas.ATTENTION_FLOPS(**sizes, visible=visible), qkv)
            flops = formulas.ATTENTION_BACKWARD_FLOPS(**sizes, visible=visible)
            backward, saved = fused.kernel_seconds(flops, 2 * qkv), qkv
        else:
            # Bytes a score: products move 2 each, softmax 4 and 6, dropout 5 each way.
            scores = heads * shape.tokens**2
            flops = formulas.ATTENTION_FLOPS(**sizes, visible=1) / 2
            product = self._hardware.kernel_seconds(flops, _BF16 * scores + qkv * 2 / 3)
            softmax, dropout, softmax_backward = (
                self._hardware.kernel_seconds(0, size * scores) for size in (4, 5, 6)
            )
            forward = 2 * product + softmax + dropout
            backward, saved = 4 * product + dropout + softmax_backward, qkv + 5 * scores
            if self._settings.recompute == "selective":
                backward, saved = backward + forward, qkv
        kernels = (
            Kernel("attention", "heavy", forward, saved),
            Kernel("attention", "heavy", backward, -saved),
        )
        return Layer(kernels[:1], kernels[1:], 0, 0)


def _keeping(kernels: tuple[Kernel, ...], nbytes: int) -> tuple[Kernel, ...]:
    """The same kernels, which together keep only `nbytes`."""
    return tuple(replace(one, kept=0 if at else nbytes) for at, one in enumerate(kernels))
