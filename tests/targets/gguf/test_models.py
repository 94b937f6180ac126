"""Each family's F16 file computes in llama.cpp what the model does in transformers, or is refused."""

import json
from dataclasses import replace

import gguf_models
import llama_cpp_tools
import pytest
import tiny
import torch
from gguf_models import ALL_FAMILIES, CODE, ENCODERS, PROSE
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense

from hfquant.errors import InputError
from hfquant.loader.float_weights import FloatWeights
from hfquant.source.client import Client
from hfquant.targets.gguf.file.describe import describe

pytestmark = pytest.mark.usefixtures("no_gradients")

TEXT = PROSE + CODE
# The weights are exact in F16, but llama.cpp rounds each product's input to it, and looks GELU up in an F16 table. That
# is at most 8 roundings in each of at most 6 layers, each within 2^-11, and independent errors add in squares.
TOLERANCE = (8 * 6) ** 0.5 * 2**-11


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **options}}


def longrope(original, frequencies=8, **options):
    factors = {
        "short_factor": [1 + 0.3 * index for index in range(frequencies)],
        "long_factor": [2 + 1.5 * index for index in range(frequencies)],
    }
    lengths = {"original_max_position_embeddings": original}
    return rope("longrope", **lengths, **factors, **options) | lengths


def gemma3_rope(full, sliding):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
LINEAR, PLAIN = (
    {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    {"rope_type": "default", "rope_theta": 50.0},
)
DECODERS = {
    **{family: (family, {}) for family in ALL_FAMILIES if family not in ENCODERS},
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama linear": ("llama", rope("linear", factor=4.0)),
    "llama dynamic": ("llama", rope("dynamic", factor=4.0)),
    "llama llama3": ("llama", LLAMA3),
    "llama yarn": ("llama", rope("yarn", **YARN)),
    "llama longrope": ("llama", longrope(32, factor=16.0)),
    "qwen2 yarn": ("qwen2", rope("yarn", **YARN)),
    "qwen2 linear": ("qwen2", rope("linear", factor=4.0)),
    "qwen3 yarn with its own attention factor": ("qwen3", rope("yarn", **YARN, attention_factor=0.8)),
    "gemma2 linear": ("gemma2", rope("linear", factor=4.0)),
    "gemma3 local and global": ("gemma3", gemma3_rope(LINEAR, PLAIN)),
    "gemma3 untied and capped": ("gemma3", {"tie_word_embeddings": False, "final_logit_softcapping": 2.0}),
    "phi3 long factors": ("phi3", longrope(32)),
    "phi3 short factors": ("phi3", longrope(256)),
    "phi3 partial and tied": ("phi3", longrope(256, 6, partial_rotary_factor=0.75) | {"tie_word_embeddings": True}),
    "gpt_oss yarn and tied": ("gpt_oss", rope("yarn", **YARN, truncate=True) | {"tie_word_embeddings": True}),
    "qwen3_5 with as many key heads as value heads": ("qwen3_5", {"linear_num_key_heads": 4}),
    "gpt2 untied and narrow": ("gpt2", {"tie_word_embeddings": False, "n_inner": 96}),
}


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def layout_of(folder):
    return describe(gguf_models.float_weights(folder), Client(folder), "tiny")


@pytest.mark.parametrize("case", DECODERS)
def test_logits_in_llama_cpp(case, tmp_path):
    family, options = DECODERS[case]
    model = gguf_models.save(tmp_path, family, **options)
    ids, logits = llama_cpp_tools.last_logits(gguf_models.float_gguf(tmp_path), TEXT)
    assert len(ids) > 32  # past the sliding windows and the shortest original context
    assert error(logits, model(torch.tensor([ids])).logits[0, -1]) < TOLERANCE


@pytest.mark.parametrize(("family", "depth"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_s_attention_scale_follows_from_its_depth(family, depth, tmp_path):
    model = gguf_models.save(tmp_path, family, num_hidden_layers=depth, query_pre_attn_scalar=16)
    ids, logits = llama_cpp_tools.last_logits(gguf_models.float_gguf(tmp_path), TEXT)
    assert error(logits, model(torch.tensor([ids])).logits[0, -1]) < TOLERANCE * (depth / 6) ** 0.5


def test_the_tolerance_notices_a_lost_rope_scaling(tmp_path):
    model = gguf_models.save(tmp_path, "llama", **LLAMA3)
    layout = layout_of(tmp_path)
    layout = replace(layout, tensors=[tensor for tensor in layout.tensors if tensor.source])
    path = gguf_models.write_float(tmp_path / "lost.gguf", layout, gguf_models.float_weights(tmp_path))
    ids, logits = llama_cpp_tools.last_logits(path, TEXT)
    assert error(logits, model(torch.tensor([ids])).logits[0, -1]) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("family", "kind", "pooling"),
    [
        ("bert", None, None),
        ("bert", None, "cls"),
        ("xlm-roberta", None, "mean"),
        ("xlm-roberta", "XLMRobertaForMaskedLM", "cls"),
        ("qwen3", "Qwen3Model", "lasttoken"),
        ("embeddinggemma", None, "mean"),
        ("modernbert", None, "cls"),
        ("nomic_bert", None, "mean"),
    ],
)
def test_embeddings_in_llama_cpp(family, kind, pooling, tmp_path):
    model = gguf_models.save(tmp_path, family, kind=kind, pooling=pooling)
    ids, vector = llama_cpp_tools.embedding(gguf_models.float_gguf(tmp_path), TEXT)
    states = model.base_model(torch.tensor([ids])).last_hidden_state[0]
    assert error(vector, {"cls": states[0], "lasttoken": states[-1]}.get(pooling, states.mean(0))) < TOLERANCE


def test_embeddinggemma_keeps_its_dense_layers(tmp_path):
    gguf_models.save(tmp_path / "plain", "embeddinggemma", pooling="mean")
    client = SentenceTransformer(str(tmp_path / "plain"), device="cpu")
    client.extend(Dense(*sizes, bias=False, activation_function=torch.nn.Identity()) for sizes in ((64, 96), (96, 64)))
    client.half().float().save(str(tmp_path / "dense"))
    _, vector = llama_cpp_tools.embedding(gguf_models.float_gguf(tmp_path / "dense"), PROSE)
    assert error(vector, client.encode(PROSE, convert_to_tensor=True)) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_block_that_drafts_tokens_is_kept(family, tmp_path):
    """Its weights are in the files, and transformers builds no module for them."""
    model = gguf_models.save(tmp_path, family)
    stored = load_file(tmp_path / "model.safetensors")
    draft = {
        f"mtp.layers.0.{name.split('layers.1.')[1]}": x + 0.25 for name, x in stored.items() if "layers.1." in name
    }
    draft |= {f"mtp.{name}.weight": torch.rand(64) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    save_file(stored | draft | {"mtp.fc.weight": torch.randn(64, 128)}, tmp_path / "model.safetensors")
    layout, weights = layout_of(tmp_path), gguf_models.float_weights(tmp_path).tensors
    assert {leaf.source for leaf in layout.leaves} == weights.keys()
    assert layout.metadata[f"{layout.architecture}.nextn_predict_layers"].value == 1
    written = {tensor.name: tensor.read(weights) for tensor in layout.tensors}
    for name in (name for name in written if name.startswith("blk.1.")):
        assert torch.allclose(written[name.replace("blk.1.", "blk.2.")], written[name] + 0.25), name
    ids, logits = llama_cpp_tools.last_logits(gguf_models.float_gguf(tmp_path), TEXT)
    assert error(logits, model(torch.tensor([ids])).logits[0, -1]) < TOLERANCE


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_no_weight_is_read(family, tmp_path):
    gguf_models.save(tmp_path, family)
    weights = gguf_models.float_weights(tmp_path)
    weights.tensors = {key: replace(stored, read=pytest.fail) for key, stored in weights.tensors.items()}
    written = {tensor.source for tensor in describe(weights, Client(tmp_path), "tiny").leaves} - {None}
    assert written == {key for key in weights.tensors if not key.startswith("pooler.")}


@pytest.mark.parametrize(
    ("family", "options"),
    [("mistral", {}), ("phi3", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_a_window_that_llama_cpp_lacks_limits_the_context(family, options, tmp_path):
    gguf_models.save(tmp_path, family, sliding_window=100, **options)
    layout = layout_of(tmp_path)
    assert layout.metadata[f"{layout.architecture}.context_length"].value == 100
    assert "sliding_window of 100" in " ".join(layout.caveats)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", rope("yarn", **YARN, beta_fast=16.0), "beta_fast"),
        ("llama", rope("yarn", **YARN, truncate=False), "truncate"),
        ("llama", rope("linear", factor=2.0, partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", {"kind": "LlamaForSequenceClassification"}, "score.weight"),
        ("llama", {"vocab_size": 300}, "only 300 rows"),
        ("qwen2", LLAMA3, "llama3"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "q_proj.bias"),
        ("gemma2", {"query_pre_attn_scalar": 24}, "query_pre_attn_scalar"),
        ("gemma2", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma2", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3", {"hidden_activation": "silu"}, "hidden_activation"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", gemma3_rope(PLAIN, LINEAR), "sliding layers"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_5", {"linear_key_head_dim": 16}, "linear_key_head_dim"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("lfm2", {"conv_bias": True}, "conv.bias"),
        ("modernbert", {"norm_bias": True}, "norm.bias"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("gpt2", {"activation_function": "relu"}, "activation_function"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"is_decoder": True}, "is_decoder"),
        ("bert", {"kind": "BertForSequenceClassification"}, "classifier"),
        ("xlm-roberta", {"kind": "XLMRobertaForMaskedLM"}, "lm_head"),
    ],
)
def test_what_llama_cpp_would_ignore_is_refused(family, options, cause, tmp_path):
    gguf_models.save(tmp_path, family, **options)
    with pytest.raises(InputError, match=cause):
        layout_of(tmp_path)


@pytest.mark.parametrize(
    ("modules", "settings", "cause"),
    [
        ({"Pooling": {}, "Dense": {}}, {}, "Dense"),
        ({"Pooling": {"pooling_mode_max_tokens": True}}, {}, "pools by max"),
        ({"Pooling": {"pooling_mode": ["cls", "mean"]}}, {}, "cls and mean"),
        ({"Pooling": {"include_prompt": False}}, {}, "include_prompt"),
        ({}, {}, "vector for each token"),
        ({"Pooling": {}}, {"truncate_dim": 8}, "truncate_dim"),
        ({"Pooling": {}}, {"prompts": {"query": "query: "}, "default_prompt_name": "query"}, "default_prompt_name"),
    ],
)
def test_sentence_modules_that_llama_cpp_lacks_are_refused(modules, settings, cause, tmp_path):
    gguf_models.save(tmp_path, "bert")
    gguf_models.add_sentence_modules(tmp_path, modules)
    (tmp_path / "config_sentence_transformers.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match=cause):
        layout_of(tmp_path)


def test_another_architecture_is_pointed_to_gguf_base(tmp_path):
    with pytest.raises(InputError, match=r"for vit.*--gguf-base"):
        describe(FloatWeights.in_memory(tiny.build("vit")), Client(tmp_path), "tiny")
