"""Tiny mixtures of experts, each with a maker of microbatches that never repeat."""

import functools

import families
import transformers as hf
import varied
from models import llava

_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def mixtral(layers=2, experts=4, **text):
    return llava(
        hf.MixtralConfig, layers=layers, vision_layers=2, num_local_experts=experts, **text
    )


def qwen3_vl_moe(**text):
    """Its first layer is dense."""
    kinds = hf.Qwen3VLMoeConfig, hf.Qwen3VLMoeForConditionalGeneration
    return families.qwen3_vl(*kinds, **_QWEN | text, mlp_only_layers=[0])


def qwen3_5_moe():
    """It has a shared expert."""
    kinds = hf.Qwen3_5MoeConfig, hf.Qwen3_5MoeForConditionalGeneration
    return families.qwen3_5(
        *kinds, **_QWEN, shared_expert_intermediate_size=16, initializer_range=0.05
    )


def gpt_oss():
    """Its experts have biases, transposed weights and interleaved gates."""
    model = llava(
        hf.GptOssConfig,
        layers=2,
        vision_layers=2,
        attention="eager",
        num_local_experts=4,
        num_experts_per_tok=2,
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.1)
    return model


def deepseek():
    """Its router picks groups of experts first."""
    routing = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    widths = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    text = {"v_head_dim": 16, "moe_intermediate_size": 16, "first_k_dense_replace": 0}
    text |= {"num_key_value_heads": 4, "layers": 2, "vision_layers": 2}
    return llava(hf.DeepseekV3Config, **routing, **widths, **text)


_qwen_microbatch = functools.partial(varied.qwen_microbatch, kinds=("image",))
MIXTURES = {
    "Mixtral": (mixtral, varied.llava_microbatch),
    "Qwen3-VL-MoE": (qwen3_vl_moe, _qwen_microbatch),
    "Qwen3.5-MoE": (qwen3_5_moe, _qwen_microbatch),
    "gpt-oss": (gpt_oss, varied.llava_microbatch),
    "DeepSeek-V3": (deepseek, varied.llava_microbatch),
}
