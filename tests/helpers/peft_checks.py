"""Holds PEFT on a quantized model to PEFT on the float model of the same decoded weights."""

import copy

import peft
import tiny
import torch

import hfquant

# Activations stay float, so the two models differ only by the order of their float32 sums.
WEIGHT_ONLY = {"method": "row-int8", "options": {"weight_only": True}}
ROUNDING = 1e-4


def assert_same(found, expected, what):
    assert (found - expected).norm() <= ROUNDING * expected.norm() + 1e-7, what


def adapt(base, config):
    """The adapted model, with each trainable value moved as if by training."""
    torch.manual_seed(0)
    model = peft.get_peft_model(base, copy.deepcopy(config))
    for _, parameter in sorted(model.named_parameters()):
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    return model.eval()


def gradients(model):
    torch.manual_seed(0)
    logits = model(**tiny.inputs(model))[0]
    logits.backward(torch.randn_like(logits))
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def check_adapter(checkpoint, config, folder):
    """Trains, saves, loads across the two bases, disables, merges, unmerges and unloads. Returns the last model."""

    def quantized():
        torch.manual_seed(0)  # some initializations draw random numbers again as an adapter loads
        return hfquant.from_pretrained(checkpoint)

    def decoded():
        return quantized().dequantize()

    reference = adapt(decoded(), config)
    expected, wanted = tiny.output(reference), gradients(reference)
    model = adapt(quantized(), config)
    assert_same(tiny.output(model), expected, "output")
    found = gradients(model)
    assert found.keys() == wanted.keys()
    assert_same(*(torch.cat([each[name].flatten() for name in wanted]) for each in (found, wanted)), "gradients")

    reference.save_pretrained(folder / "on-float")
    model.save_pretrained(folder / "on-quantized")
    loaded = tiny.output(peft.PeftModel.from_pretrained(decoded(), folder / "on-float"))
    for base, adapter in ((quantized, "on-float"), (quantized, "on-quantized"), (decoded, "on-quantized")):
        assert_same(tiny.output(peft.PeftModel.from_pretrained(base(), folder / adapter)), loaded, adapter)

    with model.disable_adapter(), reference.disable_adapter():
        assert_same(tiny.output(model), tiny.output(reference), "disabled")
    for step in ("merge_adapter", "unmerge_adapter", "merge_and_unload"):
        try:
            reference = getattr(reference, step)() or reference
        except (AttributeError, NotImplementedError, TypeError):  # not every method can be merged
            return model
        model = getattr(model, step)() or model
        assert_same(tiny.output(model), tiny.output(reference), step)
    assert len({vars(merged.config).get("tie_word_embeddings") for merged in (model, reference)}) == 1
    for name, merged in (("float", reference), ("quantized", model)):
        merged.save_pretrained(folder / name)
    assert_same(*(tiny.output(type(model).from_pretrained(folder / name)) for name in ("quantized", "float")), "saved")
    return model
