"""Tiny decoders of each family, and the comparison with transformers that their tests share."""

import copy

import torch
import transformers
from engine_checks import assert_same, lively, ran_natively, with_engine

VOCABULARY, WINDOW = 101, 6
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES = {"hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2100}
GATED = {"intermediate_size": 136, "num_key_value_heads": 2}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = {**GATED, **MIXED, "head_dim": 24, "query_pre_attn_scalar": 20}
# A line here holds a family to transformers in the engine, in llama.cpp and under channel scales. It gives the options
# that set the family apart from Llama.
LLAMA_LIKE = {
    "olmo2": {},
    "granite": {
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.5,
        "logits_scaling": 4.0,
    },
}
ROUTED = {**GATED, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": {**ROUTED, "num_local_experts": 3, "sliding_window": WINDOW},
    "granitemoe": {**ROUTED, **LLAMA_LIKE["granite"], "num_local_experts": 5, "num_experts_per_tok": 3},
    "granitemoeshared": {**ROUTED, "num_local_experts": 4, "shared_intermediate_size": 40, "residual_multiplier": 0.7},
    "qwen2_moe": {**ROUTED, "num_experts": 4, "moe_intermediate_size": 48, "shared_expert_intermediate_size": 40},
    "qwen3_moe": {
        **ROUTED,
        "num_experts": 6,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
    "gpt_oss": {
        **ROUTED,
        **MIXED,
        "num_local_experts": 4,
        "head_dim": 16,
        "swiglu_limit": 0.3,
        "attn_implementation": "eager",
    },
}
DELTA_NET = {
    **GATED,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 24,
}
HYBRIDS = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_5_moe_text": DELTA_NET | MIXTURES["qwen2_moe"],
    "lfm2": {
        **GATED,
        "num_hidden_layers": 3,
        "layer_types": ["conv", "full_attention", "conv"],
        "block_multiple_of": 8,
        "conv_bias": True,
    },
}
GEMMA4 = {**GATED, **MIXED, "model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32}
FAMILIES = {
    **{family: GATED | options for family, options in LLAMA_LIKE.items()},
    "gpt2": {},
    "llama": GATED,
    "mistral": {**GATED, "sliding_window": WINDOW},
    "qwen2": {**GATED, **MIXED, "use_sliding_window": True},
    "qwen3": {**GATED, "head_dim": 32},
    "gemma": {**GATED, "head_dim": 24},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "attn_implementation": "eager"},
    "gemma3_text": GEMMA,
    "phi3": GATED,
    "ministral3": {
        **GATED,
        "head_dim": 16,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 210.0,
            "original_max_position_embeddings": 10,
            "llama_4_scaling_beta": 0.3,
        },
    },
    "gemma4_text": {
        **GEMMA4,
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *2 * MIXED["layer_types"]],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 3.0,
    },
    "gemma4_moe": {
        **GEMMA4,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 48,
    },
    **MIXTURES,
    **HYBRIDS,
}


def decoder(family, head="ForCausalLM", **settings):
    settings = copy.deepcopy(TOKENS | SIZES | FAMILIES[family] | settings)
    attention = settings.pop("attn_implementation", "sdpa")
    config = transformers.AutoConfig.for_model(settings.pop("model_type", family), **settings)
    return lively(getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation=attention))


def pair(family, head="ForCausalLM", recipe=None, kv_bits=None, **settings):
    """A model in the engine and its plain twin, neither of which needs `no_grad`."""
    return [model.requires_grad_(False) for model in with_engine(decoder(family, head, **settings), recipe, kv_bits)]


def ids(batch, length):
    return torch.randint(2, VOCABULARY, (batch, length))


def embeddings(model, batch, length):
    """The arguments that take the place of ids."""
    config, arguments = model.config, {"inputs_embeds": torch.randn(batch, length, model.config.hidden_size)}
    if width := getattr(config, "hidden_size_per_layer_input", 0):
        arguments["per_layer_inputs"] = torch.randn(batch, length, config.num_hidden_layers, width)
    return arguments


def masks(length):
    """For three texts: none, right padding, left padding, and holes as bools."""
    right = (torch.arange(length) < torch.tensor([[length], [length // 2], [1]])).long()
    return None, right, right.flip(1), torch.rand(3, length) < 0.6


def cache_of(output):
    return output["cache"]


def agree(native, plain, *args, **kwargs):
    found, expected = native(*args, **kwargs), plain(*args, **kwargs)
    assert ran_natively(native)
    assert_same(found, expected)
    return found, expected


def agree_throughout(native, plain, length=21):
    """Under each kind of mask: a prefill, one token, and then several, each model with a cache of its own."""
    x = ids(3, length + 4)
    for mask in masks(length):
        whole = None if mask is None else torch.nn.functional.pad(mask, (0, 4), value=1)
        agree(native, plain, x[:, :length], attention_mask=mask, use_cache=False)
        caches = [cache_of(output) for output in agree(native, plain, x[:, :length], attention_mask=mask)]
        for first, end in ((length, length + 1), (length + 1, length + 4)):
            shown = None if whole is None else whole[:, :end]
            found, expected = (
                model(x[:, first:end], attention_mask=shown, past_key_values=cache)
                for model, cache in zip((native, plain), caches, strict=True)
            )
            assert ran_natively(native)
            assert_same(found, expected)


def falls_back(native, plain, reason, *args, **kwargs):
    assert_same(native(*args, **kwargs), plain(*args, **kwargs))
    assert reason in native.forward.last_refusal
