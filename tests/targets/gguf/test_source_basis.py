"""A default file is in its source's basis: an adapter fits it, and its logits are not shifted."""

import json

import gguf
import gguf_models
import llama_cpp_tools
import peft
import pytest
import tiny
import torch
import transformers

import hfquant
from hfquant.methods.ggml import round_matrix

TEXT = " ".join(gguf_models.CORPUS)
pytestmark = pytest.mark.usefixtures("no_gradients")


def ours(folder, mix, **options):
    settings = {"to": "gguf", "types": [mix], "calibration_tokens": 1024, "sampled_text": False, **options}
    (recipe := folder.parent / "recipe.yaml").write_text(json.dumps(settings))
    return next(hfquant.convert(folder, recipe, folder.parent / "out", benchmark=False).folder.glob("*.gguf"))


def theirs(folder, mix):
    base, matrix, path = gguf_models.float_gguf(folder), folder / "matrix.gguf", folder / "theirs.gguf"
    (text := folder / "text").write_text(TEXT)
    llama_cpp_tools.run("llama-imatrix", "-m", base, "-f", text, "-c", 64, "-t", 1, "-o", matrix)
    llama_cpp_tools.run("llama-quantize", "--imatrix", matrix, base, path, mix, 1)
    return path


def tensors_in(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def logits(path, model, lora=None):
    """llama.cpp's and the model's, after each of several prompts. These are short, so no BLAS takes them over."""
    runs = [llama_cpp_tools.last_logits(path, text[:16], lora=lora) for text in gguf_models.CORPUS[:4]]
    expected = [model(torch.tensor([ids])).logits[0, -1] for ids, _ in runs]
    return torch.stack([found for _, found in runs]), torch.stack(expected)


def with_adapter(model, path):
    """The model with a random adapter on all its linear layers, which is also saved at `path` for llama.cpp."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=8, lora_alpha=4, target_modules="all-linear", init_lora_weights=False)
    adapted, names = peft.get_peft_model(model, config), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, 2)
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, config.lora_alpha)
    for key, values in peft.get_peft_model_state_dict(adapted).items():
        module, half, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        writer.add_tensor(f"{names.get_name(module)}.weight.{half.lower()}", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return adapted


def with_uneven_channels(folder):
    """As in a trained model, some inputs of each matrix are much larger than others."""
    model = gguf_models.save(folder, "qwen2")
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            gains = torch.randn(len(parameter), generator=generator).exp()
            parameter *= gains / gains.square().mean().sqrt()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_0"])
def test_an_adapter_for_the_source_fits_the_file(mix, tmp_path):
    model = with_adapter(with_uneven_channels(source := tmp_path / "source"), lora := tmp_path / "lora.gguf")
    path = ours(source, mix)
    error, their_error = (tiny.error(*logits(one, model, lora)) for one in (path, theirs(source, mix)))
    assert tiny.error(*logits(path, model)) > 2 * error, "the adapter is too weak to show anything"
    # Both files' errors include a random draw: llama.cpp's rounding of the inputs, which is most of Q8_0's. Over 4
    # prompts of 64 channels, the ratio of two draws has a standard deviation of 1 / sqrt(256).
    assert error <= their_error * (1 + 4 / 16 if mix == "Q8_0" else 1)


def test_q8_0_spends_its_precision_on_the_large_inputs(tmp_path):
    model, calls = with_uneven_channels(source := tmp_path / "source"), []
    layer = model.model.layers[0].mlp.up_proj
    with layer.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
        model(**gguf_models.tokenizer("qwen2")(gguf_models.PROSE, return_tensors="pt"))
    ((inputs, expected),) = calls
    tensor = tensors_in(ours(source, "Q8_0"))["blk.0.ffn_up.weight"]
    weighted = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
    unweighted = round_matrix("Q8_0", layer.weight).decode()
    assert tiny.error(inputs @ weighted.T, expected) < tiny.error(inputs @ unweighted.T, expected)


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "bert"])
def test_what_is_not_rounded_is_the_source_s(family, tmp_path):
    gguf_models.save(source := tmp_path / "source", family, pooling="mean" if family == "bert" else None)
    written, floats = tensors_in(ours(source, "Q8_0")), tensors_in(gguf_models.float_gguf(source, kind="F32"))
    assert "LoRA" not in (tmp_path / "out" / "README.md").read_text()
    for name, tensor in written.items():
        values, expected = (
            torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)),
            torch.tensor(floats[name].data),
        )
        # A Q8_0 step is 1/127 of a block's peak, which is at most sqrt(32) times its RMS.
        assert tiny.error(values, expected) <= (32**0.5 / 127 / 2 if tensor.tensor_type.name == "Q8_0" else 0), name


@pytest.mark.parametrize(("mix", "head_type"), [("Q8_0", "Q8_0"), ("Q4_K_M", "Q5_1")])
def test_a_head_with_an_outlying_input_keeps_its_logits(mix, head_type, tmp_path):
    """As in gpt2, one huge input moves all the logits below zero, where the repetition penalty multiplies them."""
    model = gguf_models.save(source := tmp_path / "source", "gpt2", n_embd=256, n_layer=1)
    model.lm_head.weight[:, 7], model.transformer.ln_f.bias[7] = -0.2 + 0.001 * model.lm_head.weight[:, 7], 300
    model.save_pretrained(source)
    paths = ours(source, mix), theirs(source, mix)
    assert tensors_in(paths[0])["token_embd.weight"].tensor_type.name == head_type
    assert paths[0].stat().st_size <= paths[1].stat().st_size + 1024  # their metadata differ

    def penalized_kl(path):
        penalize, seen = transformers.RepetitionPenaltyLogitsProcessor(1.1), torch.arange(64).expand(4, -1)
        found, expected = (penalize(seen, one).log_softmax(-1) for one in logits(path, model))
        return (expected.exp() * (expected - found)).sum(-1).mean()

    found, expected = logits(paths[0], model)
    assert expected.max() < -50 and (found - expected).mean().abs() < 1
    assert penalized_kl(paths[0]) <= penalized_kl(paths[1])


def test_rescaling_is_asked_for_and_recorded(tmp_path):
    with_uneven_channels(source := tmp_path / "source")
    path, norm = ours(source, "Q8_0", rescale_weights=True), "blk.0.attn_norm.weight"
    assert (tensors_in(path)[norm].data != tensors_in(gguf_models.float_gguf(source))[norm].data).all()
    assert "rescale_weights: true" in (path.parent / "hfquant_recipe.yaml").read_text()
    assert "LoRA" in (path.parent / "README.md").read_text()
