"""What host passes have learnt of a model: which template serves each layer, and what has none."""

import copy
import functools
import logging
import re
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from optimus_fx.capture.probing import OpaqueReads
from optimus_fx.capture.reads import Snapshot
from optimus_fx.capture.template import Template
from optimus_fx.errors import CaptureError

logger = logging.getLogger("optimus_fx")
MAX_TEMPLATES = 256
_MAX_ROWS = 64
LOOP = "it has a loop that is long or follows the data"


class Restart(BaseException):
    """A decision has changed, so the pass begins again. The model's code must not catch it."""


class NeedsTracing(BaseException):
    """The pass must trace or decide something, which a replica's ranks may only do together."""


class Tracing(NamedTuple):
    """One row of the history: what was traced, and why."""

    number: int
    seconds: float
    traced: str
    cause: str


class Binding(NamedTuple):
    """Ties a template to one layer's `inputs` and their `sizes`, while `snapshot` holds."""

    template: Template
    snapshot: Snapshot
    inputs: Sequence[Any]
    sizes: list[int]


@functools.lru_cache(maxsize=8192)
def _unnumbered(path: str) -> str:
    return re.sub(r"\d+", "", path)


def summary_of(error: Exception, activity: str) -> str:
    """Returns a short reason, for the tables, why a module has no template or is opaque."""
    text = str(error).strip().partition("\n")[0][:120].rstrip(".")
    if isinstance(error, CaptureError):
        return text
    return f"{activity} it raised {type(error).__name__}: {text}"


def kind_of(unit: Any, path: str) -> object:
    """Returns a key that like modules of all layers share, so one decision covers them all."""
    return unit if isinstance(unit, type) else (type(unit), _unnumbered(path))


@dataclass
class Decisions:
    """How to record each module. `inlined` and `opaque` are keyed by `kind_of`, and `inlined` holds
    the path of each layer that can have no template, with the reason."""

    inlined: dict[object, tuple[tuple[str, str], ...]] = field(default_factory=dict)
    opaque: dict[object, str] = field(default_factory=dict)
    never_opaque: set[object] = field(default_factory=set)
    read_fields: set[str] = field(default_factory=set)
    keeps_caches: bool = False
    # Tables that follow from a buffer of floats, as rotary ones do, are large. They are left to
    # the device, unless `forward` needs their values.
    computes_tables: bool = False

    def inline(self, kind: object, path: str, reason: str) -> None:
        self.inlined[kind] = *self.inlined.get(kind, ()), (path, reason)

    def is_inlined(self, kind: object, path: str) -> bool:
        """Whether this layer, or two of its kind, failed. A first layer is often special."""
        layers = self.inlined.get(kind, ())
        return len(layers) > 1 or any(path == known for known, _ in layers)

    def copy(self) -> "Decisions":
        return Decisions(**{name: copy.copy(item) for name, item in vars(self).items()})


class Library:
    """A model's templates, by digest, and the history of all that was traced for it."""

    def __init__(self) -> None:
        self.templates: dict[str, Template] = {}
        self.scope = object()  # marks templates that no other model may use
        self.history: deque[Tracing] = deque(maxlen=_MAX_ROWS)
        self.bindings: dict[tuple[int, Any], list[Binding]] = {}  # by unit and signature
        self.opaque_reads = OpaqueReads()
        self.kinds: set[object] = set()  # the layer kinds that have had a template
        self.traced: Counter[object] = Counter()
        self.pinned: dict[object, set[object]] = defaultdict(set)
        self.lengths: dict[object, set[int]] = defaultdict(set)  # each module's line counts

    def add(self, template: Template) -> None:
        self.templates[template.digest] = template
        if len(self.templates) > MAX_TEMPLATES:
            del self.templates[next(iter(self.templates))]
            self.bindings.clear()
            self.lengths.clear()

    def note(self, seconds: float, traced: str, cause: str) -> None:
        number = self.history[-1].number + 1 if self.history else 1
        self.history.append(Tracing(number, seconds, traced, cause))
        logger.info("Traced %s in %.1f s, since %s.", traced, seconds, cause)
