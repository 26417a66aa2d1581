"""Keeps frozen encoders' features by the content of their input, in host memory.

Any rank of a replica may need an entry, so each holds them all, and all make the same changes.
"""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from cachetools import Cache, LRUCache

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
    """What the cache holds for one microbatch. A part is a hit only if all its items are."""

    frozen: Mapping[str, Frozen] = field(default_factory=dict)
    keys: Mapping[str, list[bytes]] = field(default_factory=dict)
    hits: frozenset[str] = frozenset()
    features: Mapping[str, Tensor] = field(default_factory=dict)  # of the hits


class FeatureCache:
    def __init__(self, capacity: int) -> None:
        self.items_asked = self.items_served = self.steps = 0
        self.is_by_image = False  # whether some microbatch has had several entries
        self._entries: LRUCache[bytes, Entry] = LRUCache(capacity, getsizeof=nbytes)
        self._weights: object = None
        self._is_stale = False  # until it is cleared, since the step that notices may be refused

    @property
    def hit_rate(self) -> float:
        return self.items_served / max(self.items_asked, 1)

    @property
    def capacity_in_entries(self) -> int:
        """At the mean size of those that it holds."""
        return int(self._entries.maxsize * len(self._entries) / max(self._entries.currsize, 1))

    def __str__(self) -> str:
        if not self.items_asked:
            return (
                "The encoder cache is unused: no encoder that is frozen, with no dropout, has run."
            )
        return (
            f"Encoder cache: {self.hit_rate:.0%} of {self.items_asked:,} inputs were hits. It "
            f"holds {in_bytes(self._entries.currsize)} of {in_bytes(self._entries.maxsize)}."
        )

    def note_weights(self, frozen: Sequence[Tensor], others: object) -> bool:
        """Remembers the weights' versions. Returns whether the cached entries are now stale.

        `others` covers sharded weights. `.data` changes no version, so checksums are compared too.
        """
        sums = defaultdict(list)
        for tensor in frozen:
            sums[tensor.device].append(bit_sums(tensor.detach()).view(torch.uint8))
        digests = [content_digest(torch.cat(of_device)) for of_device in sums.values()]
        weights = others, [(tensor.data_ptr(), version_of(tensor)) for tensor in frozen], digests
        self._is_stale |= weights != self._weights and bool(self._entries)
        self._weights = weights
        return self._is_stale

    def clear(self) -> None:
        self._entries.clear()
        self._is_stale = False

    def look_up(
        self, frozen: Mapping[str, Frozen], inputs: Mapping[str, Tensor], sizes: Sizes
    ) -> Lookup:
        """Finds a microbatch's hits. It changes nothing, since the step may yet be refused."""
        keys = {part: _keys(work, inputs, sizes) for part, work in frozen.items()}
        hits = [part for part in frozen if all(key in self._entries for key in keys[part])]
        features = {}
        for part in hits:
            # The base class reads an entry without marking it as recently used.
            entries = [Cache.__getitem__(self._entries, key) for key in keys[part]]
            for index, node in enumerate(frozen[part].features):
                joined = torch.cat([entry[index] for entry in entries])
                features[feature_name(part, index)] = joined.view(
                    [evaluate(size, sizes) for size in shape(node)]
                )
        return Lookup(frozen, keys, frozenset(hits), features)

    def update(self, lookups: Sequence[Lookup], computed: Sequence[Mapping[str, Tensor]]) -> None:
        """Counts a finished step's hits, and stores the features `computed` on any rank."""
        used: dict[bytes, Entry] = {}  # gathered first, since storing a miss may evict a hit
        self.steps += 1
        for lookup, features in zip(lookups, computed, strict=True):
            for part, keys in lookup.keys.items():
                self.items_asked += len(keys)
                self.is_by_image |= len(keys) > 1
                self.items_served += len(keys) * (part in lookup.hits)
                names = [feature_name(part, i) for i in range(len(lookup.frozen[part].features))]
                for index, key in enumerate(keys):
                    rows = (features[name].view(len(keys), -1)[index].clone() for name in names)
                    used[key] = used.pop(key, ()) or self._entries.get(key) or tuple(rows)
        for key, entry in used.items():
            if nbytes(entry) <= self._entries.maxsize:
                self._entries[key] = entry


def _keys(frozen: Frozen, inputs: Mapping[str, Tensor], sizes: Sizes) -> list[bytes]:
    items = evaluate(frozen.items, sizes)
    shared = [frozen.digest, repr(frozen.sizes(sizes)).encode()]
    shared += [content_digest(inputs[name]) for name in frozen.shared_inputs]
    common = hashlib.sha256(b"".join(shared)).digest()
    each = [inputs[name].reshape(items, -1) for name in frozen.inputs]
    return [common + b"".join(content_digest(rows[item]) for rows in each) for item in range(items)]
