"""Keeps frozen encoders' features by the content of their input, in host memory.

Any rank of a replica may need an entry, so each holds them all, and all make the same changes.
"""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from optimus_fx.capture.batch import bit_sums
from optimus_fx.cost.kernels import nbytes
from optimus_fx.ir.graphs import shape
from optimus_fx.ir.sizes import Sizes, evaluate
from optimus_fx.partitioner.frozen import Frozen, content_digest
from optimus_fx.passes.features import feature_name
from optimus_fx.torch_private import version_of
from optimus_fx.words import in_bytes

Tensor = torch.Tensor
Entry = tuple[Tensor, ...]  # one item's share of each feature, flat


@dataclass(frozen=True)
class Lookup:
    """Of one microbatch. A part is a hit only if all its items are."""

    frozen: Mapping[str, Frozen] = field(default_factory=dict)
    keys: Mapping[str, list[bytes]] = field(default_factory=dict)
    hits: frozenset[str] = frozenset()
    features: Mapping[str, Tensor] = field(default_factory=dict)  # of the hits


class FeatureCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = self.items_asked = self.items_served = 0
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self._weights: object = None

    @property
    def hit_rate(self) -> float:
        return self.items_served / max(self.items_asked, 1)

    def __str__(self) -> str:
        if not self.items_asked:
            return (
                "The encoder cache is unused: no encoder that is frozen, with no dropout, has run."
            )
        return (
            f"Encoder cache: {self.hit_rate:.0%} of {self.items_asked:,} "
            f"inputs were hits. It holds {in_bytes(self.nbytes)} of {in_bytes(self.capacity)}."
        )

    def note_weights(self, frozen: Sequence[Tensor], others: object) -> bool:
        """Returns whether entries are stale. `others` shows a change to the sharded weights.

        A change through `.data` leaves no version, so checksums are compared too.
        """
        sums = defaultdict(list)
        for tensor in frozen:
            sums[tensor.device].append(bit_sums(tensor.detach()).view(torch.uint8))
        digests = [content_digest(torch.cat(own)) for own in sums.values()]
        weights = others, [(tensor.data_ptr(), version_of(tensor)) for tensor in frozen], digests
        has_changed, self._weights = weights != self._weights, weights
        return has_changed and bool(self._entries)

    def clear(self) -> None:
        self._entries.clear()
        self.nbytes = 0

    def look_up(
        self, frozen: Mapping[str, Frozen], inputs: Mapping[str, Tensor], sizes: Sizes
    ) -> Lookup:
        """It changes nothing, since the step may yet be refused."""
        keys = {part: _keys(own, inputs, sizes) for part, own in frozen.items()}
        hits = [part for part in frozen if all(key in self._entries for key in keys[part])]
        features = {}
        for part in hits:
            entries = [self._entries[key] for key in keys[part]]
            for index, node in enumerate(frozen[part].features):
                joined = torch.cat([entry[index] for entry in entries])
                features[feature_name(part, index)] = joined.view(
                    [evaluate(size, sizes) for size in shape(node)]
                )
        return Lookup(frozen, keys, frozenset(hits), features)

    def update(self, lookups: Sequence[Lookup], computed: Sequence[Mapping[str, Tensor]]) -> None:
        """After a step, with what each microbatch computed on any rank."""
        for lookup, features in zip(lookups, computed, strict=True):
            for part, keys in lookup.keys.items():
                self.items_asked += len(keys)
                self.items_served += len(keys) * (part in lookup.hits)
                if part not in lookup.hits:
                    names = (
                        feature_name(part, i) for i in range(len(lookup.frozen[part].features))
                    )
                    self._add(keys, [features[name].view(len(keys), -1) for name in names])
                for key in keys:
                    self._entries.move_to_end(key)
        while self.nbytes > self.capacity:
            self.nbytes -= nbytes(self._entries.popitem(last=False)[1])

    def _add(self, keys: list[bytes], features: list[Tensor]) -> None:
        for item, key in enumerate(keys):
            if key not in self._entries:
                self._entries[key] = tuple(feature[item].clone() for feature in features)
                self.nbytes += nbytes(self._entries[key])


def _keys(frozen: Frozen, inputs: Mapping[str, Tensor], sizes: Sizes) -> list[bytes]:
    items = evaluate(frozen.items, sizes)
    shared = [frozen.digest, repr(frozen.sizes(sizes)).encode()]
    shared += [content_digest(inputs[name]) for name in frozen.shared_inputs]
    common = hashlib.sha256(b"".join(shared)).digest()
    each = [inputs[name].reshape(items, -1) for name in frozen.inputs]
    return [common + b"".join(content_digest(own[item]) for own in each) for item in range(items)]
