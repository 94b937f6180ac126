"""`generate` chooses the tokens that it does on the plain layers."""

import pytest
import torch
from engine_checks import ran_natively
from tiny_decoders import FAMILIES, cache_of, ids, masks, pair
from transformers.generation import BaseStreamer

SOME = pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text"])
EACH_CACHE = pytest.mark.parametrize("family", ["gpt2", "llama", "gemma3_text", "gemma4_text", "qwen3_5_text", "lfm2"])


def generated(model, x=None, **options):
    torch.manual_seed(1)
    return model.generate(x, **{"max_new_tokens": 14} | options)


def assert_same_tokens(native, plain, x=None, **options):
    found = generated(native, x, **options)
    assert torch.equal(found, generated(plain, x, **options)) and ran_natively(native)
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling_with_left_padding(family):
    assert_same_tokens(*pair(family), ids(3, 9), attention_mask=masks(9)[2], do_sample=True, top_k=20, temperature=1.5)


@EACH_CACHE
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 3, "num_return_sequences": 2}, {"use_cache": False}, {"repetition_penalty": 2.0}]
)
def test_searches(family, options):
    assert_same_tokens(*pair(family), ids(3, 9), attention_mask=masks(9)[2], **options)


@SOME
def test_a_prompt_of_embeddings(family):
    assert_same_tokens(*pair(family), inputs_embeds=torch.randn(2, 9, 72))


@SOME
def test_assisted_decoding(family):
    (native, plain), (assistant, _) = pair(family), pair(family, recipe="int8-dynamic")
    x = ids(1, 5).repeat(1, 2)
    assert torch.equal(generated(native, x, assistant_model=assistant), generated(plain, x))
    assert ran_natively(native) and ran_natively(assistant)
    assert_same_tokens(native, plain, x, prompt_lookup_num_tokens=3)


@SOME
def test_a_streamer_and_stopping_criteria(family):
    class Collector(BaseStreamer, list):
        def put(self, value):
            self.extend(value.flatten().tolist())

        def end(self):
            self.append("end")

    def is_long_enough(input_ids, scores, **_):
        return torch.tensor([input_ids.shape[1] >= 12])

    streamer = Collector()
    tokens = assert_same_tokens(*pair(family), ids(1, 5), streamer=streamer, stopping_criteria=[is_long_enough])
    assert tokens.shape == (1, 12) and streamer == [*tokens[0].tolist(), "end"] * 2


@EACH_CACHE
def test_a_chat_goes_on_from_the_cache_of_its_last_turn(family):
    native, plain = pair(family)
    turn = generated(native, ids(1, 9), return_dict_in_generate=True)
    x = torch.cat([turn.sequences, ids(1, 4)], 1)
    whole = {"attention_mask": torch.ones_like(x)}  # or `generate` would hide any padding id that the last turn chose
    assert torch.equal(generated(native, x, past_key_values=cache_of(turn), **whole), generated(plain, x, **whole))
    assert ran_natively(native)
