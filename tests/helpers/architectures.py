"""Converts a tiny random model of each architecture, reloads it, and compares it with its source.

python tests/helpers/architectures.py [NAME ...]      prints each one's output error and share left float
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from tiny import error

import hfquant
from hfquant.report.results import Report

FAMILIES = {
    "AutoModelForCausalLM": """
        bloom codegen cohere deepseek_v3 falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neox gpt_oss gptj
        granite granitemoe llama mamba mistral mixtral mpt olmo2 olmoe opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe
        rwkv stablelm starcoder2 xglm
    """,
    "AutoModelForMaskedLM": """
        albert bert convbert deberta deberta-v2 distilbert electra esm fnet longformer mobilebert modernbert mpnet
        roberta roformer squeezebert xlm-roberta
    """,
    "AutoModelForSeq2SeqLM": """
        bart blenderbot longt5 m2m_100 marian mbart mt5 pegasus switch_transformers t5
    """,
    "AutoModelForImageClassification": """
        beit bit convnext convnextv2 deit dinov2 mobilenet_v2 poolformer regnet resnet segformer swin vit
    """,
    "AutoModel": """
        clip_vision_model hubert siglip_vision_model wav2vec2 wav2vec2-conformer wavlm whisper
    """,
}
ARCHITECTURES = {name: auto for auto, names in FAMILIES.items() for name in names.split()}
SMALL = {
    64: """
        hidden_size d_model n_embd dim embedding_size embed_dim word_embed_proj_dim attention_hidden_size
        pooler_hidden_size intra_bottleneck_size
    """,
    104: """
        intermediate_size d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size
        shared_expert_intermediate_size
    """,
    2: """
        num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers num_attention_heads
        num_key_value_heads num_heads encoder_attention_heads decoder_attention_heads num_experts_per_tok
        num_kv_heads
    """,
    32: "head_dim d_kv kv_lora_rank q_lora_rank v_head_dim qk_rope_head_dim qk_nope_head_dim",
    4: "num_local_experts num_experts n_routed_experts",
    1: """
        n_group topk_group first_k_dense_replace num_sparse_encoder_layers num_sparse_decoder_layers pad_token_id
    """,
    16: "rotary_dim",
    300: "vocab_size decoder_vocab_size",
}
# With the default of two classes, a classifier's whole output is four numbers, and the two images give nearly the same
# pair. If the random head happens to make that pair small, the relative error is large whatever the quantizer does.
# The norm of n random logits varies by 1 / sqrt(2n): 50% for two classes, 7% for a hundred.
CLASSES = 100
STAGED = {"depths": [1, 1, 1, 1], "hidden_sizes": [32, 64, 64, 128]}
SPECIAL = {
    "bit": STAGED | {"num_groups": 4},
    "rwkv": {"rescale_every": 1},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "codegen": {"num_attention_heads": 4},
    "esm": {"vocab_size": 300, "pad_token_id": 1},
    "longformer": {"attention_window": 4},
    "swin": {"depths": [1, 1], "num_heads": [2, 2], "window_size": 4},
    "whisper": {"max_source_positions": 16},
    **dict.fromkeys(("poolformer", "regnet", "resnet", "segformer"), STAGED),
    **dict.fromkeys(("convnext", "convnextv2"), STAGED | {"num_stages": 4}),
    **dict.fromkeys(("hubert", "wav2vec2", "wav2vec2-conformer", "wavlm"), {"conv_dim": [32] * 7}),
}


def tiny_model(name):
    cls = transformers.CONFIG_MAPPING[name]
    defaults, settings = cls().to_dict(), {}
    for value, keys in SMALL.items():
        own = (cls.attribute_map.get(key, key) for key in keys.split())
        settings |= {key: value for key in own if isinstance(defaults.get(key), int)}
    settings |= {key: 2 for key in ("bos_token_id", "eos_token_id", "decoder_start_token_id") if key in defaults}
    settings |= {"image_size": 64} if "image_size" in defaults else {}
    settings |= {"num_labels": CLASSES} if ARCHITECTURES[name] == "AutoModelForImageClassification" else {}
    torch.manual_seed(0)
    return getattr(transformers, ARCHITECTURES[name]).from_config(cls(**settings | SPECIAL.get(name, {}))).eval()


@torch.no_grad()
def output(model):
    torch.manual_seed(1)
    ids = torch.randint(5, 300, (2, 12))
    shapes = {"pixel_values": (2, 3, 64, 64), "input_values": (2, 4000), "input_features": (2, 80, 32)}
    main = model.main_input_name
    inputs = {main: torch.randn(shapes[main]) if main in shapes else ids}
    return model(**inputs, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0]


def round_trip(name, folder):
    """Returns the converted and reloaded model, its source, and the conversion's report."""
    model = tiny_model(name)
    model.save_pretrained(folder / "source")
    report = Report.read(hfquant.convert(folder / "source", output=folder / "out", benchmark=False).folder)
    loaded = hfquant.from_pretrained(folder / "out")
    loaded.save_pretrained(folder / "again")
    assert torch.equal(output(loaded), output(hfquant.from_pretrained(folder / "again")))
    return loaded, model, report


def float_share(report, excused=None):
    """Returns the share of the source's bytes in matrices that stayed float, but for those that match `excused`."""
    counted = (layer for layer in report.float_layers if not (excused and re.search(excused, layer.name)))
    return sum(layer.bytes for layer in counted) / report.source_bytes


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Architecture | Output error | Left float |\n|---|--:|--:|")
    for name in sys.argv[1:] or sorted(ARCHITECTURES):
        with tempfile.TemporaryDirectory() as folder:
            try:
                loaded, source, report = round_trip(name, Path(folder))
                print(
                    f"| {name} | {error(output(loaded), output(source)):.1%} | {float_share(report):.1%} |", flush=True
                )
            except Exception as failure:
                print(f"| {name} | fails: {' '.join(repr(failure).split())[:200]} | |", flush=True)
