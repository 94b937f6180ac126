"""What is the trellis format's own: its search, its error at each width, its interleaved rows and its narrow scales."""

import itertools
import math

import pytest
import torch
import transformers
from matrices import encode, normal
from safetensors.torch import load_file
from tiny import error

import hfquant
from hfquant import kernels
from hfquant.formats.trellis import both_parities
from hfquant.kernels.cpu import library, trellis_search
from hfquant.methods.trellis import gaussian_levels

every_width = pytest.mark.parametrize("bits", [2, 3, 4, 5])


def values_on_path(coded_bits, levels):
    """[steps, choices]: the values that each step allows, by Ungerboeck's generators 103 and 24 (octal)."""
    b, halves = [0] * 6 + list(coded_bits), levels.view(2, -1)
    allowed = [(halves[b[t] ^ b[t - 1] ^ b[t - 6]], b[t - 2] ^ b[t - 4]) for t in range(6, len(b))]
    return torch.stack([-1 - half if parity else half for half, parity in allowed])


@every_width
def test_without_feedback_the_search_finds_the_best_of_all_paths(bits):
    (levels, deviation), steps = gaussian_levels(bits), 10
    values = normal(20, steps) * deviation
    paths = torch.stack([values_on_path(path, levels) for path in itertools.product((0, 1), repeat=steps)])
    least = (values[:, None, :, None] - paths).square().amin(3).sum(2).amin(1)
    choices, _ = trellis_search.search(values, torch.eye(steps), torch.arange(steps) == 0, levels, torch.full((20,), 9))
    assert torch.allclose((both_parities(levels)[choices.int()] - values).square().sum(1), least)


@every_width
def test_it_beats_any_quantizer_of_pairs_and_not_shannons_bound(bits):
    weight = normal(max(64, 4**bits // 4), 576)  # with few pairs for each centroid, the codebook would memorise them
    free = encode("pq", weight, block=2, centroids=4**bits, additive=False, outliers=0, iterations=40)
    pairs = error(free.decode(), weight)
    assert 2**-bits < error(encode("trellis", weight, bits=bits).decode(), weight) < math.sqrt(0.85) * pairs


@every_width
def test_feedback_within_a_block_gains_as_much_as_gptq_does(bits):
    """Only columns of one stream are correlated here, so feedback between blocks would have nothing to work on."""
    (levels, deviation), steps = gaussian_levels(bits), 96
    inputs = normal(2000, steps, seed=1)
    inputs[:, 1::2] = 0.9 * inputs[:, ::2] + 0.436 * inputs[:, 1::2]
    hessian, values = inputs.T @ inputs / len(inputs), normal(200, steps) * deviation * 0.8

    def cost(factor):
        choices, _ = trellis_search.search(values, factor, torch.arange(steps) == 0, levels, torch.zeros(200))
        errors = both_parities(levels)[choices.int()] - values
        return float((errors @ hessian * errors).sum())

    factor = torch.linalg.cholesky(hessian.inverse(), upper=True)
    gptq_gain = float(factor.diagonal().pow(-2).mean() / hessian.diagonal().mean())  # (1 + 0.19) / 2
    assert cost(factor) / cost(torch.eye(steps)) < 1.05 * gptq_gain


@every_width
@pytest.mark.parametrize(("rows", "columns"), [(7, 64), (16, 128), (45, 200), (64, 576)])
def test_a_token_has_the_same_bits_alone_and_in_any_batch(bits, rows, columns):
    matrix, x = encode("trellis", normal(rows, columns), bits=bits), normal(30, columns, seed=1)
    kernel = kernels.bind(matrix)
    assert error(whole := kernel.linear(x), x @ matrix.decode().T) < 0.02  # 7-bit activations add about 1.3%
    for tokens in (1, 2, 3, 12):
        assert torch.equal(kernel.linear(x[:tokens]), whole[:tokens])


def test_a_level_whose_mirror_image_is_too_large_is_a_fault():
    matrix = encode("trellis", normal(8, 64))
    matrix.parts["levels"][0] = 45
    assert "mirror image" in matrix.fault()


def test_scales_are_stored_in_bfloat16_and_lose_nothing(source, tmp_path):
    recipe = {"method": "trellis", "options": {"feedback": False}}
    folder = hfquant.convert(source("llama"), recipe, tmp_path / "out", benchmark=False).folder
    assert load_file(folder / "model.safetensors")["model.layers.0.mlp.up_proj.weight_scale"].dtype == torch.bfloat16
    loaded = hfquant.from_pretrained(folder)
    in_memory = hfquant.quantize(transformers.AutoModelForCausalLM.from_pretrained(source("llama")), recipe)
    for name, tensor in in_memory.state_dict().items():
        assert loaded.state_dict()[name].dtype == tensor.dtype and torch.equal(loaded.state_dict()[name], tensor), name


@pytest.mark.parametrize(("width", "is_native"), [(64, True), (72, False)])
def test_the_engine_reads_a_fused_layer_only_in_whole_strips(width, is_native):
    config = transformers.GPT2Config(vocab_size=40, n_embd=width, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    recipe = {"method": "trellis", "options": {"feedback": False}}
    model = hfquant.quantize(transformers.GPT2LMHeadModel(config).eval(), recipe)
    assert ("multiples of 16 rows" not in str(hfquant.explain(model))) == is_native
    ids = torch.arange(20)[None]
    with torch.no_grad():
        found = model(ids).logits
        model.transformer.h[0].register_forward_hook(lambda *_: None)  # which makes the plain layers run
        assert error(found, model(ids).logits) < 0.02


def test_without_the_c_library_it_is_refused_before_any_work(monkeypatch):
    for module in (library, trellis_search):
        monkeypatch.setattr(module, "load_library", lambda: "its C library was not built")
    with pytest.raises(hfquant.InputError, match="cannot make the trellis format here, because its C library"):
        hfquant.quantize(torch.nn.Linear(64, 64), {"method": "trellis"}, calibration=normal(8, 64))
