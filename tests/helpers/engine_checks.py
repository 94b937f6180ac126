"""What the tests of every family share.

The engine runs float weights too. On those no rounding can tip, so it must equal transformers to float32's precision,
which shows any wrong epsilon, activation, mask or position. Quantized models then only add the products, which have
tests of their own.
"""

import copy

import torch

import hfquant
from hfquant.engine.attach import attach_engine, detach_engine
from hfquant.engine.forward import EngineForward


def lively(model, seed=0):
    """Fresh biases are zero, fresh norms do nothing and fresh attention is flat, all of which would hide mistakes."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        parameter.data += noise * (0.2 if parameter.ndim == 1 else parameter[0].numel() ** -0.5)
    for module in model.modules():
        if hasattr(module, "A_log"):  # fresh linear attention forgets a token at once
            module.A_log.data -= 4
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data *= module.head_dim**-0.5  # Gemma 4 leaves the scores' scale to training
        if hasattr(module, "layer_scalar"):
            module.layer_scalar += 0.2 * torch.randn(1, generator=generator)
    return model.eval()


def with_engine(model, recipe=None, kv_bits=None, **options):
    """A copy that runs in the engine, and one with the same weights that runs layer by layer.

    Float weights get a float KV cache unless `kv_bits` is given, so that nothing at all is rounded.
    """
    native = copy.deepcopy(model)
    if recipe:
        hfquant.quantize(native, recipe, **options)
    attach_engine(native)
    if kv_bits or not recipe:
        hfquant.set_kv_cache_bits(native, kv_bits or 32)
    detach_engine(plain := copy.deepcopy(native))
    return native, plain


def ran_natively(module):
    forward = vars(module).get("forward")
    assert isinstance(forward, EngineForward), f"{type(module).__name__} has no engine"
    assert forward.verdict is not None and forward.last_refusal is None, forward.last_refusal
    return True


def assert_same(found, expected, tolerance=2e-5):
    """Outputs of the same class, whose tensors agree at every position, masked ones too."""
    assert type(found) is type(expected) and found.keys() == expected.keys()
    for name, reference in expected.items():
        pairs = zip(found[name], reference, strict=True) if "hidden_states" in name else [(found[name], reference)]
        for x, y in pairs:
            if isinstance(y, torch.Tensor):
                torch.testing.assert_close(x, y, rtol=0, atol=tolerance * float(y.abs().max()))
            assert (x is None) == (y is None)
