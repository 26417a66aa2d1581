"""What capture knows of transformers' conventions. Does nothing unless transformers is imported."""

import contextlib
import contextvars
import copy
import functools
import inspect
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import nn

from optimus_fx.capture.varlen import VARLEN_ATTENTION

# transformers passes `cu_seqlens` whole only to an attention with "flash" in its name.
_VARLEN = "optimus_fx_flash_varlen"
_IMPLEMENTATION = "_attn_implementation_internal"


def is_empty_cache(arg: object) -> bool:
    """Whether `arg` is an empty key-value cache, which `forward` makes even in training."""
    caches = sys.modules.get("transformers.cache_utils")
    if caches is None or not isinstance(arg, caches.Cache):
        return False
    parts = [inner for inner in vars(arg).values() if isinstance(inner, caches.Cache)] or [arg]
    return not any(_holds_tensor(layer) for part in parts for layer in getattr(part, "layers", ()))


def _holds_tensor(layer: object) -> bool:
    """Ignores 0-d tensors, which are only settings, such as the width of a window."""
    groups = (attr.values() if type(attr) is dict else [attr] for attr in vars(layer).values())
    return any(isinstance(held, torch.Tensor) and held.dim() for group in groups for held in group)


def is_output_collector(variable: contextvars.ContextVar[Any]) -> bool:
    """Whether it is the variable that a layer's hooks add to, or read `collected_kinds` from."""
    return variable.name == "output_collector"


def _collected() -> dict[str, Any]:
    capturing = sys.modules.get("transformers.utils.output_capturing")
    return (capturing and capturing._active_collector.get()) or {}


def collected_kinds() -> tuple[str, ...]:
    return tuple(_collected())


def collected_outputs() -> int:
    return sum(len(outputs) for outputs in _collected().values() if isinstance(outputs, list))


@contextlib.contextmanager
def standard_attention(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Flash attention becomes SDPA, and attention over packed windows becomes one operator."""
    pairs = [(module, vars(module)["config"]) for module in modules if "config" in vars(module)]
    pairs = [pair for pair in pairs if hasattr(pair[1], _IMPLEMENTATION)]
    with contextlib.ExitStack() as stack:
        for config in {id(config): config for _, config in pairs}.values():
            if "flash" in str(getattr(config, _IMPLEMENTATION)):
                stack.enter_context(_setting(config, _IMPLEMENTATION, "sdpa"))
                # Flash attention always keeps packed samples apart, but SDPA only with no cache.
                stack.enter_context(_setting(config, "use_cache", False))
        copies: dict[int, Any] = {}
        for module, config in pairs:
            if _attends_to_windows(module) and config._attn_implementation in ("sdpa", "eager"):
                if id(config) not in copies:
                    copies[id(config)] = _with_varlen(config)
                stack.enter_context(_setting(module, "config", copies[id(config)]))
        yield


@contextlib.contextmanager
def _setting(owner: object, name: str, value: object) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes.update(dict.fromkeys(before, value))
    try:
        yield
    finally:
        attributes.update(before)


def _attends_to_windows(module: nn.Module) -> bool:
    has_dropout = module.training and bool(vars(module).get("attention_dropout"))
    return _has_packed_path(type(module).forward) and not has_dropout


@functools.lru_cache(maxsize=1024)
def _has_packed_path(forward: Any) -> bool:
    """Whether `forward` passes the windows' bounds to an attention function that takes them."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    if code is None or "cu_seqlens" not in code.co_varnames:
        return False
    keywords = (
        name for const in code.co_consts for name in (const if type(const) is tuple else [const])
    )
    return "ALL_ATTENTION_FUNCTIONS" in code.co_names and "cu_seq_lens_q" in keywords


def _with_varlen(config: Any) -> Any:
    """Returns a copy of `config` that selects varlen attention, so other modules are unaffected.
    Each config keeps one copy, so that a layer reads the same object in every step."""
    from transformers import AttentionInterface

    AttentionInterface.register(_VARLEN, _attend)
    clone = _clone_of(config)
    vars(clone).clear()
    vars(clone).update(vars(config), **{_IMPLEMENTATION: _VARLEN})
    return clone


@cached(LRUCache(16), key=lambda config: (id(config), type(config)), lock=threading.Lock())
def _clone_of(config: Any) -> Any:
    return copy.copy(config)


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    bounds, scale = options.get("cu_seq_lens_q"), options.get("scaling")
    is_plain = attention_mask is None and not options.get("dropout")
    is_plain &= all(options.get(name) is None for name in ("sliding_window", "softcap", "s_aux"))
    if not is_plain or bounds is None or options.get("cu_seq_lens_k") is not bounds:
        raise NotImplementedError("attention over packed windows takes no mask, dropout or cap")
    if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    is_causal = bool(options.get("is_causal", getattr(module, "is_causal", False)))
    output, _ = VARLEN_ATTENTION(query, key, value, bounds, float(scale), is_causal)
    return output.transpose(1, 2), None
