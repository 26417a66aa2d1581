"""What capture knows of transformers' and peft's conventions. It imports neither by itself."""

import contextlib
import contextvars
import copy
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import nn

from optimus_fx.capture.grouped import run_experts
from optimus_fx.capture.interception import patched
from optimus_fx.capture.varlen import VARLEN_ATTENTION

# transformers passes `cu_seqlens` whole only to an attention with "flash" in its name.
_VARLEN = "optimus_fx_flash_varlen"
_IMPLEMENTATION = "_attn_implementation_internal"
_GROUPED, _OF_EXPERTS = "optimus_fx_grouped", "_experts_implementation_internal"
_GROUPED_ALIKE = "auto", "grouped_mm", "batched_mm", "sonicmoe", "deepgemm"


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


def collects_from_inside() -> bool:
    """Whether outputs are being collected that arise inside a layer, as a router's logits do."""
    return any("hidden_states" not in kind for kind in _collected())


def with_collected(forward: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Returns a layer's result, and what it added to the collector, which then no longer has it."""
    lists = {k: x for k, x in _collected().items() if type(x) is list and "hidden_states" not in k}
    lengths = {kind: len(outputs) for kind, outputs in lists.items()}
    output = forward(*args, **kwargs)
    added = {kind: outputs[lengths[kind] :] for kind, outputs in lists.items()}
    for kind, outputs in lists.items():
        del outputs[lengths[kind] :]
    return output, added


def collect(output: Any, added: dict[str, list[Any]]) -> Any:
    """Undoes `with_collected`."""
    for kind, outputs in added.items():
        _collected()[kind] += outputs
    return output


@contextlib.contextmanager
def standard_kernels(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Flash attention becomes SDPA, attention over packed windows becomes one operator, and experts
    become grouped products."""
    pairs = [(module, vars(module)["config"]) for module in modules if "config" in vars(module)]
    pairs = [pair for pair in pairs if hasattr(pair[1], _IMPLEMENTATION)]
    with contextlib.ExitStack() as stack:
        for config in {id(config): config for _, config in pairs}.values():
            if "flash" in str(getattr(config, _IMPLEMENTATION)):
                stack.enter_context(_setting(config, _IMPLEMENTATION, "sdpa"))
                # Flash attention always keeps packed samples apart, but SDPA only with no cache.
                stack.enter_context(_setting(config, "use_cache", False))
        if wrapper := getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None):
            stack.enter_context(patched(wrapper, "_activate_lora", _with_adapted_parameter))
        copies: dict[object, Any] = {}
        for module, config in pairs:
            if _attends_to_windows(module) and config._attn_implementation in ("sdpa", "eager"):
                setting = _IMPLEMENTATION, _VARLEN
            elif _can_group(module, config):
                setting = _OF_EXPERTS, _GROUPED
            else:
                continue
            if (key := (id(config), setting)) not in copies:
                copies[key] = _with_setting(config, *setting)
            stack.enter_context(_setting(module, "config", copies[key]))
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


@contextlib.contextmanager
def _with_adapted_parameter(wrapper: Any, adapters: list[str]) -> Iterator[None]:
    """peft adapts a bare parameter, such as experts have, by rebuilding its module in each call.
    This gives the module the same sum, and changes nothing that lasts."""
    deltas = (wrapper.get_delta_weight(name) for name in adapters if name in wrapper.lora_A)
    attributes, name = vars(wrapper.get_base_layer()), wrapper.parameter_name
    attributes[name] = sum(deltas, wrapper.get_param())
    try:
        yield
    finally:
        attributes.pop(name, None)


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


def _can_group(module: nn.Module, config: Any) -> bool:
    """Whether `module` holds experts whose kernel transformers lets a configuration choose. A loop
    of the user's own may compute something else, and quantised experts need their own kernel."""
    attributes = vars(module)
    if not {"has_gate", "has_bias", "is_transposed"} <= attributes.keys():
        return False
    chosen, is_stock = vars(config).get(_OF_EXPERTS, ""), "transformers." in type(module).__module__
    is_alike = chosen in _GROUPED_ALIKE or (is_stock and chosen in (None, "eager"))
    is_plain = all(x.is_floating_point() and x.itemsize > 1 for x in module.parameters())
    has_more = attributes.get("has_post_expert_norm") or attributes.get("_is_expert_parallel")
    return is_alike and is_plain and not has_more


def _with_setting(config: Any, name: str, value: str) -> Any:
    """Returns a copy of `config` that selects one of our kernels, so other modules are unaffected.
    Each config keeps one copy, so that a layer reads the same object in every step."""
    import transformers

    if value == _VARLEN:
        transformers.AttentionInterface.register(_VARLEN, _attend)
    else:
        sys.modules["transformers.integrations.moe"].ExpertsInterface.register(_GROUPED, _experts)
    clone = _clone_of(config, name)
    vars(clone).clear()
    vars(clone).update(vars(config), **{name: value})
    return clone


@cached(LRUCache(16), lambda config, name: (id(config), type(config), name), threading.Lock())
def _clone_of(config: Any, name: str) -> Any:
    return copy.copy(config)


def _experts(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    def projection(name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = getattr(module, name)
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        return weight if module.is_transposed else weight.transpose(1, 2), bias

    up = projection("gate_up_proj" if module.has_gate else "up_proj")
    gate = module._apply_gate if module.has_gate else module.act_fn
    return run_experts(hidden_states, top_k_index, top_k_weights, up, gate, projection("down_proj"))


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
