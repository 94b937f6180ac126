"""Exports leave in float what vLLM builds in float, use the published tensor names, and load in transformers."""

import json
import re

import pytest
import tiny
import torch
import transformers as tf
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer

import hfquant
from hfquant.checkpoint.reader import Stored
from hfquant.report.results import Report
from hfquant.targets.decoded import file_names

WIDE = tiny.DECODER | {"intermediate_size": 128}
VISION = tiny.SIZES | {"image_size": 16, "patch_size": 8}
MODELS = tiny.MODELS | {
    "untied": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**WIDE)),
    "embedder": lambda: tf.Qwen3Model(tf.Qwen3Config(**WIDE, head_dim=32)),
    "roberta": lambda: tf.RobertaForSequenceClassification(
        tf.RobertaConfig(**tiny.TEXT | {"max_position_embeddings": 66})
    ),
    "qwen-moe": lambda: tf.Qwen2MoeForCausalLM(
        tf.Qwen2MoeConfig(
            **WIDE, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, shared_expert_intermediate_size=64
        )
    ),
    "llava": lambda: tf.LlavaForConditionalGeneration(
        tf.LlavaConfig(text_config=tf.LlamaConfig(**WIDE), vision_config=tf.CLIPVisionConfig(**VISION))
    ),
    "gemma3": lambda: tf.Gemma3ForConditionalGeneration(
        tf.Gemma3Config(text_config=WIDE | {"head_dim": 32}, vision_config=VISION, mm_tokens_per_image=4)
    ),
    "idefics2": lambda: tf.Idefics2ForConditionalGeneration(
        tf.Idefics2Config(
            text_config=WIDE | {"model_type": "mistral"},
            vision_config=VISION,
            perceiver_config={"hidden_size": 64, "resampler_depth": 1, "resampler_n_latents": 4},
        )
    ),
    "bart": lambda: tf.BartForConditionalGeneration(
        tf.BartConfig(vocab_size=tiny.VOCABULARY, d_model=64, encoder_layers=1, decoder_layers=1)
    ),
    "siglip": lambda: tf.SiglipModel(tf.SiglipConfig(text_config=tiny.TEXT, vision_config=VISION)),
    "modernbert": lambda: tf.ModernBertModel(tf.ModernBertConfig(**tiny.TEXT)),
    "neox": lambda: tf.GPTNeoXForCausalLM(tf.GPTNeoXConfig(**tiny.TEXT)),
    "nomic": lambda: tf.NomicBertModel(tf.NomicBertConfig(**tiny.TEXT)),
    "opt": lambda: tf.OPTForCausalLM(tf.OPTConfig(**tiny.TEXT, ffn_dim=128, tie_word_embeddings=False)),
}


def recipe(int4=(), skip=()):
    rules = [{"name": name, "method": "int4-uniform", "optional": True} for name in int4]
    rules += [{"name": name, "skip": True} for name in skip] + [{"kind": "conv", "skip": True, "optional": True}]
    return {"method": "row-int8", "options": {"weight_only": True}, "rules": rules}


UNIFORM = recipe()
MIXED = recipe(int4=["q_proj", "down_proj", "lm_head"], skip=["up_proj"])
MIXED_BERT = recipe(int4=["intermediate"], skip=["key"])


@pytest.fixture
def exported(run, tmp_path):
    """Converts and exports a model, and holds the export, in stock transformers, to its checkpoint's output."""

    def export(kind, recipe, to="compressed-tensors"):
        torch.manual_seed(0)
        source = tiny.save(MODELS[kind]().eval(), tmp_path / "source")
        checkpoint = hfquant.convert(source, recipe, tmp_path / "checkpoint", benchmark=False).folder
        run("export", checkpoint, "--to", to, "-o", "export", "--no-benchmark")
        folder, quantized = tmp_path / "export", hfquant.from_pretrained(checkpoint)
        hfquant.set_kv_cache_bits(quantized, 32)  # as the export has in transformers
        model, info = type(quantized).from_pretrained(folder, output_loading_info=True)
        assert not any(info.values()), info
        # Rounding a row that peaks at 3 sigma to int8 errs by 3 / 127 / sqrt(12) = 0.7%, in 2 layers in series.
        bound = 0.014 if Report.read(folder).caveats else 1e-5
        assert tiny.error(tiny.output(model), tiny.output(quantized)) < bound
        return folder

    return export


@pytest.mark.parametrize(
    ("kind", "recipe", "quantized"),
    [
        ("llama", UNIFORM, 14),
        ("untied", UNIFORM, 15),
        ("untied", MIXED, 11),
        ("embedder", MIXED, 10),
        ("classifier", UNIFORM, 12),
        ("masked", MIXED_BERT, 6),
        ("roberta", MIXED_BERT, 6),
        ("mixtral", UNIFORM, 13),
        ("qwen-moe", UNIFORM, 19),
        ("llava", MIXED, 11),
        ("gemma3", UNIFORM, 14),
        ("idefics2", UNIFORM, 15),
    ],
)
def test_only_the_blocks_of_the_language_model_and_its_head_are_quantized(exported, kind, recipe, quantized):
    """test_vllm.py, which is slow, runs such files in vLLM itself."""
    names = [layer.name for layer in Report.read(exported(kind, recipe)).layers]
    assert len(names) == quantized
    assert not [name for name in names if re.search(r"vision|projector|connector|pooler|classifier|cls|gate\.", name)]


def test_a_fused_set_takes_one_scheme_and_the_card_says_so(exported):
    report = Report.read(exported("untied", MIXED))
    formats = {layer.name.split(".")[-2]: layer.format for layer in report.layers}
    assert formats == dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "W8A16") | dict.fromkeys(
        ("down_proj", "lm_head"), "W4A16"
    )
    assert report.caveats[-1].startswith("2 layers were rounded a second time")
    assert "fuses" in {layer.name: layer.reason for layer in report.float_layers}["model.layers.0.mlp.gate_proj.weight"]


def test_a_renamed_head_is_targeted_under_both_names(exported):
    folder = exported("neox", UNIFORM)
    (group,) = json.loads((folder / "config.json").read_text())["quantization_config"]["config_groups"].values()
    assert group["targets"] == ["Linear", "lm_head", "embed_out"]
    assert "embed_out.weight_packed" in load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("kind", "layer"), [("opt", "lm_head"), ("nomic", "encoder.layers.0.attn.Wqkv")])
def test_what_vllm_reads_only_in_float_is_float_and_ignored(exported, kind, layer):
    folder = exported(kind, UNIFORM)
    assert load_file(folder / "model.safetensors")[f"{layer}.weight"].dtype == torch.float32
    assert layer in json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]


@pytest.mark.parametrize("kind", ["mixtral", "llava", "nomic", "vit"])
def test_a_float_export_has_the_tensors_of_its_source(exported, tmp_path, kind):
    found = load_file(exported(kind, UNIFORM, "float") / "model.safetensors")
    source = load_file(tmp_path / "source" / "model.safetensors")
    # A new CLIP tower is saved without the prefix that the published ones have.
    source = {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in source.items()}
    assert found.keys() == source.keys()
    for name, tensor in source.items():  # int8 errs by at most half a step, which is rounded up to a bfloat16
        assert (found[name] - tensor).abs().max() <= tensor.abs().max() / 127 * (1 + 2**-8) ** 2 / 2, name


@pytest.mark.parametrize(("kind", "dequantize"), [("t5", True), ("modernbert", True), ("llama", False)])
def test_packed_layers_are_decoded_on_load_only_where_transformers_needs_a_weight(exported, kind, dequantize):
    config = json.loads((exported(kind, UNIFORM) / "config.json").read_text())["quantization_config"]
    assert config.get("dequantize", False) == dequantize


def test_siglips_mlp_stays_float_at_a_width_that_vllm_does_not_quantize(tmp_path):
    source = tiny.save(MODELS["siglip"]().eval(), tmp_path / "source")
    folder = hfquant.convert(source, UNIFORM, tmp_path / "out", to="compressed-tensors", benchmark=False).folder
    names = [layer.name for layer in Report.read(folder).layers]
    assert not [name for name in names if ".mlp." in name]
    assert {f"{tower}_model.encoder.layers.0.self_attn.out_proj.weight" for tower in ("text", "vision")} <= set(names)


def in_sentence_transformers(cls, folder):
    return SentenceTransformer(str(folder)).encode(["the town"], convert_to_tensor=True)


def in_cross_encoder(cls, folder):
    return CrossEncoder(str(folder)).predict([("the town", "it was")], convert_to_tensor=True)


def generating(cls, folder):
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return cls.from_pretrained(folder).generate(torch.tensor([[5, 6, 7]]), **options).logits[0]


def text_features(cls, folder):
    return cls.from_pretrained(folder).get_text_features(torch.tensor([[5, 6, 7]])).pooler_output


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("kind", "use"),
    [
        ("t5", generating),
        ("bart", generating),
        ("siglip", text_features),
        ("bert", in_sentence_transformers),
        ("reranker", in_cross_encoder),
    ],
)
@torch.no_grad()
def test_an_export_runs_in_clients_that_never_call_the_model_itself(kind, use, mixed, tmp_path):
    source = tiny.save(model := MODELS[kind]().eval(), tmp_path / "source")
    if use is in_sentence_transformers:
        SentenceTransformer(str(source)).save(str(source := tmp_path / "embedder"), create_model_card=False)
    rules = [{"name": name, "method": "fp8", "optional": True} for name in ("wo", "out_proj", "intermediate")]
    chosen = UNIFORM | {"rules": rules + UNIFORM["rules"]} if mixed else "cuda-int8"
    checkpoint = hfquant.convert(source, chosen, tmp_path / "checkpoint", benchmark=False).folder
    for to in ("compressed-tensors", "float"):
        hfquant.export(checkpoint, to, tmp_path / to)
    # A second rounding to int8 errs by 0.7% a layer, as above, and T5 has four in series.
    bound = 0.028 if mixed else 1e-5
    assert tiny.error(*(use(type(model), tmp_path / to) for to in ("compressed-tensors", "float"))) < bound
    assert ("whatever the recipe chose" in (tmp_path / "compressed-tensors" / "README.md").read_text()) == mixed


def test_names_that_transformers_could_not_read_back_are_not_used(monkeypatch):
    model = tiny.build("llama")
    tensors = {name: Stored.of(tensor) for name, tensor in model.state_dict().items()}
    monkeypatch.setattr(file_names, "file_names", lambda _, given: {f"old.{k}": v for k, v in given.items()})
    assert file_names.under_file_names(model, tensors, caveats := []).keys() == tensors.keys()
    assert "vLLM" in caveats[0]
