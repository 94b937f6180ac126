"""What the tests of the text encoders share."""

import copy

import torch
import transformers
from engine_checks import assert_same, lively, ran_natively, with_engine

HEADS = ("Model", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMaskedLM")
RECIPES = ("int8-dynamic", "int4-rounded")
VOCABULARY, POSITIONS, PAD = 211, 300, 1
SIZES = {"hidden_size": 72, "num_attention_heads": 3, "num_hidden_layers": 2, "intermediate_size": 136}


def build(prefix, head="Model", attention=None, **settings):
    """A small model, with widths that are no multiple of a group or a vector."""
    sizes = {"dim": 72, "n_heads": 3, "n_layers": 2, "hidden_dim": 136} if prefix == "DistilBert" else SIZES
    shared = {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS, "pad_token_id": PAD}
    config = getattr(transformers, f"{prefix}Config")(**(sizes | shared | settings), attn_implementation=attention)
    return lively(getattr(transformers, prefix + head)(config))


def texts(batch, length):
    return torch.randint(PAD + 1, VOCABULARY, (batch, length))


def masks(batch, length):
    right = torch.arange(length) < torch.linspace(length, 1, batch)[:, None]
    holes = torch.rand(batch, length) < 0.6
    holes[:, length // 2] = True
    return [None, right.long(), right.flip(1).long(), holes.long(), holes, right.float()]


@torch.no_grad()
def assert_agree(native, plain, *args, tolerance=2e-5, **kwargs):
    found = native(*args, **kwargs)
    assert ran_natively(native)
    assert_same(found, plain(*args, **kwargs), tolerance)


@torch.no_grad()
def assert_falls_back(native, plain, reason, *args, **kwargs):
    found = native(*args, **kwargs)
    assert reason in native.forward.last_refusal
    assert_same(found, plain(*args, **kwargs))


def assert_equals_transformers(model, shapes=((1, 1), (1, 9), (3, 17), (2, 70))):
    native, plain = with_engine(model)
    for shape in shapes:
        for mask in masks(*shape):
            ids = texts(*shape)
            assert_agree(native, plain, ids if mask is None else ids.masked_fill(mask == 0, PAD), attention_mask=mask)
    for wanted in (True, -1, [0, 7]):
        assert_agree(native, plain, texts(2, 9), output_hidden_states=wanted)


@torch.no_grad()
def assert_quantized_like_the_layers(model, recipe):
    """A last bit can tip a rounding, so the paths may differ: by less than quantizing changed the model."""
    native, plain = with_engine(model, recipe)
    inputs = {"input_ids": texts(4, 21), "attention_mask": masks(4, 21)[1]}
    found, expected, exact = (each(**inputs)[0] for each in (native, plain, copy.deepcopy(model)))
    assert ran_natively(native)
    assert (found - expected).norm() < (expected - exact).norm()
    assert_same_bits_in_any_batch(native)


@torch.no_grad()
def assert_same_bits_in_any_batch(native):
    lengths, threads = (45, 9, 1, 17, 32), torch.get_num_threads()
    mask = torch.arange(50) < torch.tensor(lengths)[:, None]
    ids = texts(*mask.shape).masked_fill(~mask, PAD)
    alone = [native(ids[None, row, :length]) for row, length in enumerate(lengths)]
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            together = native(ids, attention_mask=mask.long())
            assert ran_natively(native)
            for row, output in enumerate(alone):
                for name, expected in output.items():
                    assert torch.equal(together[name][row, : expected.shape[1]], expected[0]), name
    finally:
        torch.set_num_threads(threads)
