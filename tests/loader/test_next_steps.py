"""What people do next with a quantized model: dequantize it, add tokens, train adapters, merge them, convert them."""

import json

import peft
import pytest
import tiny
import torch
import transformers as tf
from tiny import error, output

import hfquant
from hfquant.hub.adapters import merge_adapter
from hfquant.hub.model_files import locate
from hfquant.layers.swap import quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
UNTIED = tf.LlamaConfig(**tiny.DECODER)


def reloaded(model, folder):
    model.save_pretrained(folder)
    return hfquant.from_pretrained(folder)


@torch.no_grad()
def trained(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model.eval()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "masked", "t5", "mixtral", "resnet"])
def test_dequantize_gives_a_stock_float_model(converted, kind, tmp_path):
    model = hfquant.from_pretrained(converted(kind, "int8-static" if kind == "resnet" else "int8-dynamic"))
    output(model)
    stock, weights = tiny.build(kind), {name: getattr(*use).clone() for name, *use in quantized_weights(model)}
    assert model.dequantize() is model and all(parameter.requires_grad for parameter in model.parameters())
    assert dict(model.named_parameters()).keys() == dict(stock.named_parameters()).keys()
    assert all(torch.equal(model.get_parameter(name), values) for name, values in weights.items())
    assert error(output(model), output(stock)) < 0.05
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())
    assert error(output(type(stock).from_pretrained(tmp_path)), output(model)) < 1e-5
    assert error(output(hfquant.quantize(model)), output(stock)) < 0.07


@torch.no_grad()
def test_a_folded_norm_comes_back_fit_for_training(tmp_path):
    """With running statistics that are those of the batch, training mode and evaluation mode agree."""
    stock = tiny.build("resnet")
    pixels = torch.cat([tiny.inputs(stock)["pixel_values"].roll(shift, -1) for shift in range(32)])
    for norm in (module for module in stock.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = 1
        norm.weight.mul_(torch.randn_like(norm.weight).sign())
        norm.bias.normal_()
    expected = stock.train()(pixels).logits
    hfquant.quantize(stock.eval(), "int8-static", calibration=[{"pixel_values": pixels}]).save_pretrained(
        tmp_path / "q"
    )
    hfquant.export(tmp_path / "q", "float", tmp_path / "float")
    for model in (
        hfquant.from_pretrained(tmp_path / "q").dequantize(),
        type(stock).from_pretrained(tmp_path / "float"),
    ):
        assert error(model(pixels).logits, expected) < 0.05 and error(model.train()(pixels).logits, expected) < 0.05


def test_dequantize_to_another_dtype(converted):
    model = hfquant.from_pretrained(converted("llama")).dequantize(torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {output(model).dtype} == {torch.bfloat16}


@pytest.mark.parametrize("rows", [tiny.VOCABULARY + 5, tiny.VOCABULARY - 7])
@pytest.mark.parametrize("kind", ["llama", "untied", "masked", "gpt2", "t5"])
@torch.no_grad()
def test_resizing_the_vocabulary(converted, kind, rows, tmp_path):
    is_untied = kind == "untied"
    model = (
        hfquant.quantize(tf.LlamaForCausalLM(UNTIED).eval()) if is_untied else hfquant.from_pretrained(converted(kind))
    )
    ids, kept = torch.tensor([[5, 6, 7]]), min(rows, tiny.VOCABULARY)
    extra = {"decoder_input_ids": ids} if kind == "t5" else {}
    before = model(ids, **extra).logits
    model.resize_token_embeddings(rows)
    assert error(model(ids, **extra).logits[..., :kept], before[..., :kept]) < 0.03
    again, last = reloaded(model, tmp_path), torch.full((1, 3), rows - 1)
    assert torch.equal(again(last, **extra).logits, model(last, **extra).logits) and list(quantized_weights(again))
    for each in (model, again):
        embedding, head = each.get_input_embeddings().weight, each.get_output_embeddings().weight
        assert len(head) == rows and embedding.requires_grad and (embedding is head) != is_untied


def test_lora_trains_a_quantized_head_and_reloads(tmp_path):
    stock = tf.RobertaForSequenceClassification(tf.RobertaConfig(**tiny.TEXT, num_labels=100))
    base = reloaded(hfquant.quantize(stock), tmp_path / "base")
    assert "classifier.out_proj.weight" in [name for name, _, _ in quantized_weights(base)]
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value"]))
    model(**tiny.inputs(model), labels=torch.tensor([0, 1, 99])).loss.backward()
    assert base.classifier.modules_to_save.default.out_proj.weight.grad.any()
    expected = output(trained(model))
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(hfquant.from_pretrained(tmp_path / "base"), tmp_path / "adapter")
    assert torch.equal(output(again), expected)
    again.load_adapter(tmp_path / "adapter", "second")
    again.set_adapter("second")
    assert torch.equal(output(again), expected)
    merged = model.merge_and_unload()
    assert error(output(merged), expected) < 0.03
    assert torch.equal(output(reloaded(merged, tmp_path / "merged")), output(merged))


ADAPTERS = {
    "lora": ("llama", lambda: peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")),
    "dora": ("llama", lambda: peft.LoraConfig(use_dora=True)),
    "transposed": ("gpt2", lambda: peft.LoraConfig()),
    "ia3": ("t5", lambda: peft.IA3Config(task_type="SEQ_2_SEQ_LM")),
    "loha": ("bert", lambda: peft.LoHaConfig(target_modules=["query", "value"], init_weights=False)),
    "tokens": ("llama", lambda: peft.LoraConfig(trainable_token_indices=list(range(5, 200)))),
    "tied head": ("llama", lambda: peft.LoraConfig(target_modules=["lm_head"])),
    "tied embedding": ("masked", lambda: peft.LoraConfig(target_modules=["word_embeddings"])),
    "added tokens": ("llama", lambda: peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"])),
}


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("name", ["lora", "dora", "transposed", "ia3", "loha"])
def test_merging_agrees_with_merging_into_the_decoded_model(converted, name, safe, tmp_path):
    kind, settings = ADAPTERS[name]
    model = trained(peft.get_peft_model(hfquant.from_pretrained(converted(kind)), settings()))
    model.save_pretrained(tmp_path / "adapter")
    decoded = hfquant.from_pretrained(converted(kind)).dequantize()
    expected = output(peft.PeftModel.from_pretrained(decoded, tmp_path / "adapter"))
    model.merge_adapter()
    once = output(model)
    model.unmerge_adapter()
    assert error(output(model), once) < 0.01  # a last bit can tip the rounding of an activation
    merged = model.merge_and_unload(safe_merge=safe)
    assert list(quantized_weights(merged))
    assert torch.equal(output(reloaded(merged, tmp_path / "merged")), output(merged))
    assert error(output(merged.dequantize()), expected) < 1e-5


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_merged_into_what_it_was_trained_on(source, converted, name, quantized, tmp_path):
    kind, settings = ADAPTERS[name]
    stock = type(tiny.build(kind))
    base = stock.from_pretrained((converted if quantized else source)(kind))
    if name == "added tokens":
        base.resize_token_embeddings(tiny.VOCABULARY + 4)
    model = trained(peft.get_peft_model(base, settings()))
    model.save_pretrained(tmp_path / "adapter")
    merged = stock.from_pretrained(merge_adapter(locate(tmp_path / "adapter"), tmp_path, False).folder)
    assert error(output(merged), output(model)) < (0.03 if quantized else 1e-4)
    if name in ("lora", "tied head", "tied embedding"):
        folder = hfquant.convert(tmp_path / "adapter", output=tmp_path / "out", benchmark=False).folder
        assert error(output(hfquant.from_pretrained(folder)), output(model)) < 0.05


def test_an_adapter_with_no_task_type_keeps_its_head(converted, tmp_path):
    base = tf.AutoModelForSequenceClassification.from_pretrained(converted("masked"), num_labels=3)
    model = trained(peft.get_peft_model(base, peft.LoraConfig(modules_to_save=["classifier", "pooler"])))
    model.save_pretrained(tmp_path / "adapter")
    folder = hfquant.convert(tmp_path / "adapter", output=tmp_path / "out", benchmark=False).folder
    assert error(output(hfquant.from_pretrained(folder)), output(model)) < 0.05


def test_adapters_that_cannot_be_merged_are_refused(source, tmp_path):
    def convert(settings, **changes):
        base = tf.AutoModelForCausalLM.from_pretrained(source("llama"))
        peft.get_peft_model(base, settings).save_pretrained(tmp_path / "adapter")
        tiny.edit_json(tmp_path / "adapter" / "adapter_config.json", lambda saved: saved.update(changes))
        hfquant.convert(tmp_path / "adapter", output=tmp_path / "out", benchmark=False)

    with pytest.raises(hfquant.InputError, match="changes no weight"):
        convert(peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for targets in (["q_proj"], ["q_proj", "k_proj", "v_proj"]):
        with pytest.raises(hfquant.InputError, match="do not match the model's layers"):
            convert(peft.LoraConfig(target_modules=["q_proj", "v_proj"]), target_modules=targets)


def test_a_part_that_is_saved_without_its_manifest_does_not_load(tmp_path):
    wrapper = hfquant.quantize(torch.nn.ModuleDict({"encoder": tiny.build("bert")}))
    wrapper.encoder.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        tf.AutoModel.from_pretrained(tmp_path)
