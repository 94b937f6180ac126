"""Quantized files of tiny models: the types that they get, the edits before rounding, and llama.cpp's reading."""

import re

import gguf
import gguf_models
import llama_cpp_tools
import pytest
import tiny
import torch

from hfquant.hub.model_files import locate
from hfquant.methods.ggml import round_matrix
from hfquant.pipeline.build import Build
from hfquant.source.client import Client
from hfquant.targets.gguf.file.decode import decoded_weights
from hfquant.targets.gguf.file.describe import describe
from hfquant.targets.gguf.file.mixes import MIXES
from hfquant.targets.gguf.file.reader import read_gguf
from hfquant.targets.gguf.plan import plan_mix
from hfquant.targets.gguf.recipe import GgufRecipe
from hfquant.targets.gguf.target import GgufFiles
from hfquant.targets.gguf.write import Encoder
from hfquant.tasks.outputs import divergence
from hfquant.workbench.source_model import DataOptions, open_source

RECIPE = GgufRecipe(calibration_tokens=512, sampled_text=False)
WIDE = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1}  # ffn_down takes the fallbacks
pytestmark = pytest.mark.usefixtures("no_gradients")


def encoder_of(folder, **options):
    source = open_source(locate(folder), folder, DataOptions(), False)
    return Encoder(GgufFiles(source, RECIPE.model_copy(update=options)), folder)


def outputs(encoder, weights=None):
    calibration = encoder.target.source.calibration(encoder.work(8).tokens, weights=weights)
    return calibration.run(calibration.batches[-1])


def decoded(encoder, path):
    floats = encoder.target.source.float_weights
    return type(floats)(floats.model, decoded_weights(path, encoder.layout, floats), floats.groups)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("family", gguf_models.FAMILIES)
def test_rescaling_changes_the_weights_and_not_the_function(family, tmp_path):
    gguf_models.save(tmp_path, family, pooling="mean" if "bert" in family else None)
    encoder = encoder_of(tmp_path, rescale_weights=True)
    floats, easier = encoder.target.source.float_weights.tensors, encoder.target.weights.tensors
    changed = {
        tensor.name.split(".")[-2]
        for tensor in encoder.layout.tensors
        if not torch.equal(tensor.read(floats), tensor.read(easier))
    }
    held = {tensor.name.split(".")[-2] for tensor in encoder.layout.tensors}
    assert changed >= held & {"attn_norm", "attn_v", "attn_qkv", "attn_output", "ffn_norm"}
    assert ("ffn_down" in changed) == (family not in ("bert", "xlm-roberta", "gpt2"))
    assert divergence(outputs(encoder), outputs(encoder, encoder.target.weights)) < 1e-6


def test_a_rescaled_tied_head_loses_its_mean_row_and_its_outlying_inputs(tmp_path):
    """As in gpt2: one input of the head is huge, and its column is the same in every row."""
    model = gguf_models.save(tmp_path, "gpt2", n_embd=256, n_layer=1)
    model.lm_head.weight += torch.randn(256)
    model.transformer.wpe.weight -= model.lm_head.weight.mean(0)
    model.lm_head.weight[:, 7], model.transformer.ln_f.bias[7] = 0.25, 2000
    model.save_pretrained(tmp_path)
    encoder = encoder_of(tmp_path, rescale_weights=True)
    encoder.write(plan_mix(encoder.layout, "Q6_K"), path := tmp_path / "model.gguf")
    ids, found = llama_cpp_tools.last_logits(path, gguf_models.PROSE)
    expected = model(torch.tensor([ids])).logits[0, -1]
    # Rounded beside that input, the others would all be zero, and the logits would be equal.
    assert tiny.error(found - found.mean(), expected - expected.mean()) < 0.2


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    gguf_models.save(folder := tmp_path_factory.mktemp("wide"), "llama", **WIDE)
    return encoder_of(folder)


@pytest.mark.parametrize("mix", MIXES)
def test_llama_cpp_computes_what_the_gguf_package_decodes(wide, mix, tmp_path):
    plan, path = plan_mix(wide.layout, mix), tmp_path / "model.gguf"
    wide.write(plan, path)
    assert path.stat().st_size == plan.nbytes and types_in(path) == plan.types
    ids, found = llama_cpp_tools.last_logits(path, gguf_models.PROSE)
    expected = wide.target.source.runnable(torch.device("cpu"), decoded(wide, path))(torch.tensor([ids])).logits[0, -1]
    # Rounding a product's inputs to 8 bits under a peak of 4 sigma costs 4 / 127 / sqrt(12) = 0.9%, and there are 8.
    assert tiny.error(found, expected) < 8**0.5 * 0.009 * 1.5


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", WIDE | {"num_hidden_layers": 16, "num_key_value_heads": 1, "intermediate_size": 32}),
        ("qwen2", {"intermediate_size": 256, "num_hidden_layers": 8}),
        ("gpt2", {"n_embd": 256, "n_layer": 3}),
        ("mixtral", WIDE | {"intermediate_size": 32, "num_local_experts": 8, "head_dim": 64}),
        ("qwen3_5_moe", {"hidden_size": 256}),
        ("lfm2", {"hidden_size": 256, "intermediate_size": 32}),
        ("gemma4", {"hidden_size": 256, "intermediate_size": 32}),
    ],
)
def test_each_mix_has_llama_quantizes_types(family, options, tmp_path):

    gguf_models.save(tmp_path, family, **options)
    base, layout = (
        gguf_models.float_gguf(tmp_path),
        describe(gguf_models.float_weights(tmp_path), Client(tmp_path), "tiny"),
    )
    (text := tmp_path / "text").write_text(2 * gguf_models.PROSE)
    llama_cpp_tools.run("llama-imatrix", "-m", base, "-f", text, "-c", 16, "-o", tmp_path / "matrix.gguf")
    for mix in MIXES if "moe" in family or family == "mixtral" else MIXES.keys() - {"MXFP4"}:  # theirs is for experts
        options = ("--dry-run", "--imatrix", tmp_path / "matrix.gguf", base, mix.replace("MXFP4", "MXFP4_MOE"))
        printed = llama_cpp_tools.run("llama-quantize", *options).stderr.decode(errors="replace")
        rows = re.findall(r"\] (\S+) +- \[.*?type = +(\w+),(?:(?:.|\n(?!\[))*?MiB \((\w+)\))?", printed)
        theirs = {name: (after or before).upper() for name, before, after in rows}
        ours = plan_mix(layout, mix).types
        assert {name: type.replace("BF16", "F16") for name, type in ours.items()} == {
            name: type.replace("BF16", "F16") for name, type in theirs.items()
        }, mix


def their_types(base, mix):
    llama_cpp_tools.run("llama-quantize", base, path := base.with_name("theirs"), mix, 1)
    return types_in(path)


def test_a_model_as_deep_as_70b_has_llama_quantizes_types(tmp_path):
    gguf_models.save(tmp_path, "llama", hidden_size=256, head_dim=8, intermediate_size=32, num_hidden_layers=80)
    layout = describe(gguf_models.float_weights(tmp_path), Client(tmp_path), "tiny")
    assert plan_mix(layout, "Q4_K_M").types == their_types(gguf_models.float_gguf(tmp_path), "Q4_K_M")


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """The encoder of a Mixtral with eight experts."""
    folder, sizes = tmp_path_factory.mktemp("mixture"), WIDE | {"intermediate_size": 32}
    gguf_models.save(folder, "mixtral", num_local_experts=8, **sizes)
    return encoder_of(folder)


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_moe", "gemma4_moe", "lfm2"])
def test_calibration_serves_every_matrix_in_the_file_s_own_order(family, tmp_path):
    """gpt-oss stores its experts transposed, and Qwen 3.5's file has the columns of `out_proj` in another order."""
    gguf_models.save(tmp_path, family)
    encoder = encoder_of(tmp_path)
    plan, path = plan_mix(encoder.layout, "Q4_0"), tmp_path / "model.gguf"
    assert {tensor.name for tensor in encoder.served(plan)} == {
        name for name, type in plan.types.items() if "Q" in type
    }
    errors = [layer.error for layer in encoder.write(plan, path)]
    assert max(errors) < 0.5  # a matrix in the wrong order is off by 1.41
    held, written = decoded(encoder, path).tensors, read_gguf(path).tensors
    for tensor in encoder.layout.tensors:
        assert torch.allclose(tensor.read(held).flatten(), written[tensor.name].rows().flatten(), atol=1e-5), (
            tensor.name
        )


def test_stacked_experts_are_calibrated(mixture, tmp_path):
    encoder = mixture
    encoder.write(plan_mix(encoder.layout, "Q4_0"), path := tmp_path / "model.gguf")
    calibration, calls = encoder.calibration(encoder.work(4.5)), []
    experts = calibration.model.model.layers[0].mlp.experts
    with experts.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output))):
        calibration.run(calibration.batches[0])
    ((inputs, expected),) = calls

    def error(weights):
        return tiny.error(torch.func.functional_call(experts, weights, inputs), expected)

    floats, written = encoder.target.source.float_weights.tensors, decoded(encoder, path).tensors
    keys = {name: f"model.layers.0.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj")}
    values = {name: floats[key].load() for name, key in keys.items()}
    nearest = {name: round_matrix("Q4_0", one.flatten(0, 1)).decode().view_as(one) for name, one in values.items()}
    assert error({name: written[key].load() for name, key in keys.items()}) < error(nearest)


def kl_of(encoder):
    return lambda path: {"kl": float(divergence(outputs(encoder), outputs(encoder, decoded(encoder, path))))}


def searched(encoder, folder, require=(), max_size=None):
    """The file that `auto` writes for a goal, its entry in the report, and the size of the smallest that it could."""
    recipe = RECIPE.model_copy(update={"types": ["auto"]}).requiring(require, max_size)
    build = Build(encoder.target.source, recipe, benchmark=False)
    (folder := folder / "result").mkdir(parents=True)
    [variant] = build.run(folder).variants
    return folder / variant.file, variant, build.target.ladder(folder).smallest().planned().weight_bytes


def test_auto_gives_bytes_to_the_matrices_that_matter(tmp_path):
    """Attention's output is scaled by 0.01, so its errors cost 10^-4 as much as the MLP's, which is worth 6.6 bits.

    Attention's step up from 2.6 bits then gains less than any step of an MLP matrix up to 8.5 bits. So attention gets
    only what is left when no such step fits. Which of its matrices takes that is a near tie, and is not asserted.
    """
    model = gguf_models.save(tmp_path, "llama", **WIDE)
    model.model.layers[0].self_attn.o_proj.weight *= 0.01
    model.save_pretrained(tmp_path)
    encoder = encoder_of(tmp_path)
    encoder.write(usual := plan_mix(encoder.layout, "Q4_K_M"), tmp_path / "usual.gguf")
    path, variant, smallest = searched(encoder, tmp_path, max_size=usual.nbytes)
    assert smallest < path.stat().st_size <= usual.nbytes and variant.label == "Q4_K_M"

    def attention_bytes_above_q2_k(file):
        matrices = [one for one in gguf.GGUFReader(file).tensors if ".attn_" in one.name and len(one.shape) == 2]
        return sum(one.n_bytes - one.n_elements * 2.625 / 8 for one in matrices)

    widest_step = 256 * 288 * (8.5 - 6) / 8  # Q5_1 to Q8_0, since ffn_down's rows do not fit Q6_K
    assert attention_bytes_above_q2_k(path) < widest_step < attention_bytes_above_q2_k(tmp_path / "usual.gguf") / 2
    assert kl_of(encoder)(path)["kl"] < kl_of(encoder)(tmp_path / "usual.gguf")["kl"]


def test_auto_spends_more_on_a_stricter_goal(wide, tmp_path):
    sizes = []
    for bound in (0.02, 0.002):
        path, variant, _ = searched(wide, tmp_path / str(bound), [f"kl<={bound}"])
        assert variant.measurements.figures["kl"] <= bound
        sizes.append(path.stat().st_size)
    assert sizes[0] < sizes[1] < plan_mix(wide.layout, "Q8_0").nbytes
