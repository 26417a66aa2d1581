"""Shapes by name: the Optimus paper's models, Qwen3-VL's, and Hugging Face configurations."""

from pathlib import Path
from typing import Any

_GPT = {"vocab": 51200}
_QWEN3_MOE = {"kv_heads": 4, "head_dim": 128, "gated": True, "vocab": 151936}
_QWEN3_MOE |= {"experts": 128, "experts_per_token": 8}
LLMS: dict[str, dict[str, Any]] = {
    "gpt-11b": {"layers": 80, "hidden": 3072, "heads": 24, **_GPT},
    "gpt-175b": {"layers": 96, "hidden": 12288, "heads": 96, **_GPT},
    "llama-70b": {
        **{"layers": 80, "hidden": 8192, "heads": 64, "kv_heads": 8},
        **{"mlp": 28672, "gated": True, "vocab": 32000},
    },
    "qwen3-30b-a3b": {"layers": 48, "hidden": 2048, "heads": 32, "mlp": 768, **_QWEN3_MOE},
    "qwen3-235b-a22b": {"layers": 94, "hidden": 4096, "heads": 64, "mlp": 1536, **_QWEN3_MOE},
}
ENCODERS: dict[str, dict[str, Any]] = {
    name: {"layers": 48, "hidden": hidden, "heads": hidden // 128}
    for name, hidden in {"vit-3b": 2304, "vit-5b": 3072, "vit-11b": 4096, "vit-22b": 6144}.items()
} | {"qwen3-vit": {"layers": 27, "hidden": 1152, "heads": 16, "mlp": 4304}}

_CONFIG_NAMES = {
    "layers": ("encoder_layers", "depth", "num_hidden_layers"),
    "hidden": ("embed_dim", "d_model", "hidden_size"),
    "heads": ("encoder_attention_heads", "num_heads", "num_attention_heads"),
    "kv_heads": ("num_key_value_heads",),
    "mlp": ("encoder_ffn_dim", "n_inner", "moe_intermediate_size", "intermediate_size"),
}
_LLM_NAMES = {
    "vocab": ("vocab_size",),
    "head_dim": ("head_dim",),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts"),
    "experts_per_token": ("num_experts_per_tok",),
    "shared_mlp": ("shared_expert_intermediate_size",),
}


def read_config(model: str, folder: Path) -> Any:
    """`model` is a hub name, or a path from `folder`. Raises ValueError if it cannot be read."""
    try:
        import transformers
    except ImportError:
        raise ValueError(f"{model!r} needs transformers. Install it, or give the shape") from None
    local = folder / Path(model).expanduser()
    try:
        return transformers.AutoConfig.from_pretrained(
            local if local.exists() else model, trust_remote_code=False
        )
    except Exception as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"{model!r} cannot be read: {reason}") from None


def tower_of(config: Any) -> Any:
    """Returns the configuration of the model's encoder, or None."""
    towers = (getattr(config, name, None) for name in ("vision_config", "audio_config"))
    return next(filter(None, towers), None)


def shape_of(config: Any, is_llm: bool) -> dict[str, Any]:
    config = config.get_text_config() if is_llm else tower_of(config) or config

    def first(*names: str) -> Any:
        return next(filter(None, (getattr(config, name, None) for name in names)), None)

    shape = {key: first(*names) for key, names in _CONFIG_NAMES.items()}
    shape["gated"] = first("hidden_act") in ("silu", "swish") or bool(first("hidden_activation"))
    if is_llm:
        shape |= {key: first(*names) for key, names in _LLM_NAMES.items()}
        if shared := first("n_shared_experts"):
            shape["shared_mlp"] = shape["shared_mlp"] or shared * shape["mlp"]
    elif isinstance(first("image_size"), int) and isinstance(first("patch_size"), int):
        shape["tokens"] = (config.image_size // config.patch_size) ** 2
    else:
        shape["tokens"] = first("max_source_positions")
    return {key: value for key, value in shape.items() if isinstance(value, int)}
