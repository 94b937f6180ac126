"""`--gguf-base` finds each tensor's source by value, and refuses a file that is not the model's."""

import random
from dataclasses import replace

import gguf
import gguf_models
import llama_cpp_tools
import pytest
import torch
import transformers
from gguf import GGUFValue, GGUFValueType
from gguf_models import FAMILIES, WIRED_DIFFERENTLY

from hfquant.errors import InputError
from hfquant.loader.float_weights import FloatWeights
from hfquant.source.client import Client
from hfquant.targets.gguf.file.base_file import layout_from_base
from hfquant.targets.gguf.file.base_names import require_right_names
from hfquant.targets.gguf.file.contents import constant
from hfquant.targets.gguf.file.decode import decoded_weights
from hfquant.targets.gguf.file.describe import describe
from hfquant.targets.gguf.file.matching import Matcher
from hfquant.targets.gguf.file.reader import read_gguf

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def facts(layout):
    def listed(values):
        return None if values is None else values.tolist()

    return [
        (
            t.name,
            t.shape,
            t.source,
            t.transposed,
            listed(t.rows),
            t.offset,
            t.compute and listed(t.compute({})),
            t.float32,
        )
        for t in layout.tensors
    ]


def described(folder, family="llama", **options):
    gguf_models.save(folder, family, **options)
    weights = gguf_models.float_weights(folder)
    return weights, describe(weights, Client(folder), "tiny")


def base_with(folder, weights, layout, name, change):
    """A base file in which one tensor's values are changed, or left out if `change` is None."""
    tensors = [
        constant(name, change(t.read(weights.tensors)), t.float32) if t.name == name else t
        for t in layout.tensors
        if change or t.name != name
    ]
    return gguf_models.write_float(folder / "base.gguf", replace(layout, tensors=tensors), weights)


def write_by_package(path, architecture, tensors, alignment=32, lists=()):
    writer = gguf.GGUFWriter(path, architecture)
    for key, values in lists:
        writer.add_array(key, values)
    writer.add_custom_alignment(alignment)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    for name, values in tensors.items():
        writer.add_tensor(name, values.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("family", "kind"), [*((family, "F16") for family in FAMILIES), ("gpt2", "BF16"), ("bert", "F32")]
)
def test_a_file_gives_back_the_layout_that_made_it(family, kind, tmp_path):
    options = {"attention_bias": True, "rope_parameters": LLAMA3} if family == "llama" else {}
    weights, layout = described(tmp_path, family, **options)
    base = gguf_models.write_float(tmp_path / "base.gguf", layout, weights, kind)
    found = layout_from_base(base, weights)
    assert facts(found) == facts(layout)
    assert gguf_models.write_float(tmp_path / "again.gguf", found, weights, kind).read_bytes() == base.read_bytes()


@pytest.mark.parametrize("family", WIRED_DIFFERENTLY)
def test_stacked_experts_moved_columns_and_transformed_vectors_are_traced(family, tmp_path):
    weights, layout = described(tmp_path, family)
    found = layout_from_base(base := gguf_models.write_float(tmp_path / "base.gguf", layout, weights), weights)
    assert gguf_models.write_float(tmp_path / "again.gguf", found, weights).read_bytes() == base.read_bytes()
    assert [tensor.source for tensor in found.tensors] == [tensor.source for tensor in layout.tensors]
    assert not any(tensor.compute for tensor in found.tensors if not tensor.float32)  # so calibration serves them all


def test_a_tensor_that_joins_weights_or_scales_one_is_traced(tmp_path):
    weights, layout = described(tmp_path)
    by_name = {tensor.name: tensor for tensor in layout.tensors}
    joined = torch.cat([by_name.pop(f"blk.0.attn_{role}.weight").read(weights.tensors) for role in "qkv"])
    by_name["qkv"] = constant("blk.0.attn_qkv_gate.weight", joined, False)
    by_name["output.weight"] = constant("output.weight", 0.3 * by_name["output.weight"].read(weights.tensors), False)
    base = gguf_models.write_float(tmp_path / "base.gguf", replace(layout, tensors=list(by_name.values())), weights)
    found = layout_from_base(base, weights)
    assert [leaf.source.split(".")[-2] for leaf in found.tensors[-1].leaves] == ["q_proj", "k_proj", "v_proj"]
    assert gguf_models.write_float(tmp_path / "again.gguf", found, weights).read_bytes() == base.read_bytes()
    key = "model.layers.0.self_attn.k_proj.weight"
    assert torch.equal(decoded_weights(base, found, weights)[key].load(), weights.tensors[key].load())


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_equal_vectors_are_told_apart_by_name(family, tmp_path):
    """A quantizer folds different scales into norms that start equal, so each must be traced to its own source."""
    model = gguf_models.save(tmp_path, family, attention_bias=family == "llama")
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.fill_(0.5)
    weights = FloatWeights.in_memory(model)
    layout = describe(weights, Client(tmp_path), "tiny")
    base = gguf_models.write_float(tmp_path / "base.gguf", layout, weights)
    assert facts(layout_from_base(base, weights)) == facts(layout)


def mixtral_tensors():
    """Mixtral's fused gate_up_proj is [experts, 2 * width, hidden], and the file stores its two halves apart."""
    config = transformers.MixtralConfig(**gguf_models.SIZES, num_key_value_heads=2, num_local_experts=3, vocab_size=50)
    model = transformers.MixtralForCausalLM(config)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2), {}
    for key, values in model.state_dict().items():
        if ".experts." not in key:
            is_float32 = values.ndim == 1 or key.endswith("mlp.gate.weight")
            tensors[names.get_name(key, (".weight",))] = values if is_float32 else values.half()
            continue
        roles = ["down"] if key.endswith("down_proj") else ["gate", "up"]
        for role, part in zip(roles, values.chunk(len(roles), 1), strict=True):
            tensors[f"blk.{key.split('.')[2]}.ffn_{role}_exps.weight"] = part.half()
    return FloatWeights.in_memory(model), tensors


def test_an_architecture_that_hfquant_does_not_describe(tmp_path):
    weights, tensors = mixtral_tensors()
    base = write_by_package(tmp_path / "base.gguf", "llama", tensors, alignment=4096)

    layout = layout_from_base(base, weights)
    assert list(layout.metadata) == ["general.architecture"]
    for tensor in layout.tensors:
        assert torch.equal(tensor.read(weights.tensors).to(tensors[tensor.name].dtype), tensors[tensor.name])
        assert tensor.float32 == (tensors[tensor.name].dtype == torch.float32)
    key = "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(decoded_weights(base, layout, weights)[key].load(), weights.tensors[key].load().half().float())


def test_a_bias_whose_name_has_no_such_ending_is_traced(tmp_path):
    settings = {"layer_types": ["full_attention"] * 2, "num_dense_layers": 1, "num_experts": 4, "vocab_size": 50}
    config = transformers.Lfm2MoeConfig(**gguf_models.ROUTED, **settings, moe_intermediate_size=32)
    model = gguf_models.randomized(transformers.Lfm2MoeModel(config))
    bias = model.layers[1].feed_forward.expert_bias.normal_()
    base = read_gguf(write_by_package(tmp_path / "base.gguf", "lfm2moe", {"blk.1.exp_probs_b.bias": bias}))
    found = Matcher(weights := FloatWeights.in_memory(model), "lfm2moe", base.tensors).match("blk.1.exp_probs_b.bias")
    require_right_names([found], weights, "lfm2moe", "base.gguf")
    assert found.source == "layers.1.feed_forward.expert_bias"


def test_numbers_that_the_metadata_holds_must_be_the_model_s(tmp_path):
    config = transformers.ApertusConfig(**gguf_models.DECODER, vocab_size=50, rope_parameters={"rope_type": "default"})
    model = transformers.ApertusForCausalLM(config)
    names, lists = gguf.get_tensor_name_map(gguf.MODEL_ARCH.APERTUS, 2), []
    state = gguf_models.randomized(model).state_dict()
    tensors = {names.get_name(key, (".weight",)): values for key, values in state.items() if ".act_fn." not in key}
    for name in ("alpha_n", "alpha_p"):
        lists.append((f"xielu.{name}", [float(state[f"model.layers.{layer}.mlp.act_fn.{name}"]) for layer in (0, 1)]))
    weights = FloatWeights.in_memory(model)
    layout = layout_from_base(write_by_package(tmp_path / "base.gguf", "apertus", tensors, lists=lists), weights)
    assert list(layout.metadata["xielu.alpha_p"].value) == lists[1][1]
    lists[1][1][1] += 1
    with pytest.raises(InputError, match=r"lacks model\.layers\.1\.mlp\.act_fn\.alpha_p, which"):
        layout_from_base(write_by_package(tmp_path / "other.gguf", "apertus", tensors, lists=lists), weights)


def one_value_changed(values):
    values.view(-1)[-1] += 0.01
    return values


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("blk.1.ffn_up.weight", one_value_changed, r"blk.1.ffn_up.weight .* is not model.layers.1.mlp.up_proj"),
        ("blk.0.attn_output.weight", lambda values: one_value_changed(values.roll(1, 1)), "blk.0.attn_output.weight"),
        ("blk.0.attn_output.weight", lambda values: 3 * one_value_changed(values), "blk.0.attn_output.weight"),
        ("blk.0.attn_v.weight", lambda values: values[:1].expand_as(values), "blk.0.attn_v.weight"),
        ("blk.1.ffn_norm.weight", one_value_changed, "blk.1.ffn_norm.weight"),
        ("blk.1.ffn_down.weight", None, "lacks model.layers.1.mlp.down_proj"),
        ("output.weight", None, "lacks lm_head"),
    ],
)
def test_a_file_that_is_not_the_model_s_is_refused(name, change, cause, tmp_path):
    weights, layout = described(tmp_path)
    with pytest.raises(InputError, match=cause):
        layout_from_base(base_with(tmp_path, weights, layout, name, change), weights)


@pytest.mark.parametrize(
    ("family", "renamed", "cause"),
    [
        ("llama", {"blk.0.attn_v.weight": "blk.0.attn_t.weight"}, "'blk.0.attn_t.weight', which the gguf package"),
        ("llama", {"blk.0.attn_norm.weight": "blk.0.attn_norm.weighu"}, "weighu"),
        ("llama", {"blk.0.attn_norm.weight": "blk.00.attn_norm.weight"}, "blk.00"),
        ("llama", {"rope_freqs.weight": "rope_freqr.weight"}, "rope_freqr"),
        ("llama", {"rope_freqs.weight": None}, "lacks rope_freqs.weight"),
        ("llama", {"blk.1.attn_norm.weight": "blk.3.attn_norm.weight"}, "lacks model.layers.1.input_layernorm"),
        ("llama", {"blk.0.ffn_up.weight": "blk.0.ffn_up_exps.weight"}, "reads that weight as blk.0.ffn_up.weight"),
        ("llama", {"blk.0.ffn_norm.weight": "blk.0.ffn_norm.bias"}, "reads that weight as blk.0.ffn_norm.weight"),
        ("qwen2", {"token_embd.weight": "output.weight"}, "lacks token_embd.weight"),
        (
            "gemma2",
            {"blk.0.attn_norm.weight": "blk.0.ffn_norm.weight", "blk.0.ffn_norm.weight": "blk.0.attn_norm.weight"},
            "reads that weight as blk.0.attn_norm.weight",
        ),
    ],
)
def test_a_wrong_tensor_name_is_refused(family, renamed, cause, tmp_path):
    weights, layout = described(tmp_path, family, **({"rope_parameters": LLAMA3} if family == "llama" else {}))
    tensors = [replace(t, name=name) for t in layout.tensors if (name := renamed.get(t.name, t.name))]
    with pytest.raises(InputError, match=cause):
        layout_from_base(
            gguf_models.write_float(tmp_path / "base.gguf", replace(layout, tensors=tensors), weights), weights
        )


def test_any_flipped_bit_in_a_name_is_refused(tmp_path):
    weights, layout = described(tmp_path, "gemma3", num_hidden_layers=2)
    path = gguf_models.float_gguf(tmp_path)
    raw, generator = path.read_bytes(), random.Random(0)
    for tensor in layout.tensors:
        place = raw.index(tensor.name.encode()) + generator.randrange(len(tensor.name))
        path.write_bytes(raw[:place] + bytes([raw[place] ^ 1 << generator.randrange(7)]) + raw[place + 1 :])
        with pytest.raises(InputError):
            layout_from_base(path, weights)


def test_a_file_with_half_of_a_fused_weight_is_refused(tmp_path):
    weights, tensors = mixtral_tensors()
    del tensors["blk.1.ffn_gate_exps.weight"]
    with pytest.raises(InputError, match=r"lacks part of model.layers.1.mlp.experts.gate_up_proj"):
        layout_from_base(write_by_package(tmp_path / "base.gguf", "llama", tensors), weights)


def test_a_damaged_architecture_is_refused_and_a_new_one_is_not(tmp_path):
    weights, _ = described(tmp_path)
    path = gguf_models.float_gguf(tmp_path)
    raw = path.read_bytes()
    path.write_bytes(raw.replace(b"llama", b"llamb", 1))
    with pytest.raises(InputError, match="no settings for its architecture, 'llamb'"):
        layout_from_base(path, weights)
    path.write_bytes(raw.replace(b"llama", b"llamb"))
    assert layout_from_base(path, weights).architecture == "llamb"


def test_a_quantized_file_is_refused(tmp_path):
    weights, _ = described(tmp_path)
    llama_cpp_tools.run("llama-quantize", gguf_models.float_gguf(tmp_path), tmp_path / "q8.gguf", "Q8_0", 1)
    with pytest.raises(InputError, match="holds Q8_0 tensors"):
        layout_from_base(tmp_path / "q8.gguf", weights)


def test_a_split_file_is_refused(tmp_path):
    weights, layout = described(tmp_path)
    layout.metadata["split.count"] = GGUFValue(3, GGUFValueType.UINT16)
    with pytest.raises(InputError, match=r"one of 3 parts.*--merge"):
        layout_from_base(gguf_models.write_float(tmp_path / "part.gguf", layout, weights), weights)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda raw: b"", "not a GGUF file"),
        (lambda raw: b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file"),
        (lambda raw: raw[:4] + b"\0\0\0\3" + raw[8:], "little-endian"),
        (lambda raw: raw[:8] + b"\xff" * 8 + raw[16:], "damaged or incomplete"),
        (lambda raw: raw[:3000], "damaged or incomplete"),
        (lambda raw: raw[:-100], "does not hold all of 'output.weight'"),
    ],
)
def test_a_damaged_file_is_refused(damage, cause, tmp_path):
    weights, _ = described(tmp_path)
    path = gguf_models.float_gguf(tmp_path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        layout_from_base(path, weights)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot read"):
        layout_from_base(tmp_path / "absent.gguf", described(tmp_path)[0])


def test_damage_to_the_table_of_tensors_never_changes_the_weights(tmp_path):
    weights, layout = described(tmp_path)
    path = gguf_models.float_gguf(tmp_path)
    raw, generator = path.read_bytes(), random.Random(0)
    table = range(raw.index(b"token_embd.weight") - 8, raw.rindex(b"output.weight") + 45)
    for place in generator.sample(table, 60):
        path.write_bytes(raw[:place] + bytes([raw[place] ^ 0x81]) + raw[place + 1 :])
        try:
            found = layout_from_base(path, weights)
        except InputError:
            continue
        assert facts(found) == facts(layout), place
