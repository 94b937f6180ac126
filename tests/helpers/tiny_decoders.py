"""Tiny decoders of each family, and the comparison with transformers that their tests share."""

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
    **MIXTURES,
}


def decoder(family, head="ForCausalLM", **settings):
    settings = TOKENS | SIZES | FAMILIES[family] | settings
    attention = settings.pop("attn_implementation", "sdpa")
    config = transformers.AutoConfig.for_model(family, **settings)
    return lively(getattr(transformers, f"AutoModel{head}").from_config(config, attn_implementation=attention))


def pair(family, head="ForCausalLM", recipe=None, kv_bits=None, **settings):
    """A model in the engine and its plain twin, neither of which needs `no_grad`."""
    return [model.requires_grad_(False) for model in with_engine(decoder(family, head, **settings), recipe, kv_bits)]


def ids(batch, length):
    return torch.randint(2, VOCABULARY, (batch, length))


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
