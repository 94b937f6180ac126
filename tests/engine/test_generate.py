"""The lean loop gives what transformers' own loop gives, on the same engine."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
import transformers as tf
from engine_checks import lively, with_engine

from hfquant.engine import generate

IDS = torch.randint(5, tiny.VOCABULARY, (3, 7), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = (torch.arange(7) >= torch.tensor([0, 3, 5])[:, None]).long()
MANY_ENDS = list(range(5, 40))
SETTINGS = {
    "greedy": {},
    "padded": {"attention_mask": LEFT_PADDED},
    "sampled": {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.7, "num_return_sequences": 2},
    "ends early": {"eos_token_id": MANY_ENDS},
    "least length": {"eos_token_id": MANY_ENDS, "min_new_tokens": 9, "repetition_penalty": 1.3},
    "least total": {"eos_token_id": MANY_ENDS, "min_length": 12},
    "chunked prefill": {"prefill_chunk_size": 3, "attention_mask": LEFT_PADDED},
    "static cache": {"cache_implementation": "static", "disable_compile": True},
}


@pytest.fixture
def model():
    return with_engine(lively(tiny.build("llama")), "int8-dynamic")[0]


@pytest.fixture
def loops(monkeypatch):
    ran, lean = [], generate._generate
    monkeypatch.setattr(generate, "_generate", lambda *arguments: ran.append(1) or lean(*arguments))
    return ran


def both(model, *arguments, **settings):
    for method in (model.generate, type(model).generate.__get__(model)):
        torch.manual_seed(0)
        yield method(*arguments, **copy.deepcopy({"max_new_tokens": 20, **settings}))


@pytest.mark.parametrize("name", SETTINGS)
def test_tokens_scores_and_logits_are_transformers_own(model, loops, name):
    flags = dict.fromkeys(("return_dict_in_generate", "output_scores", "output_logits"), True)
    found, expected = both(model, IDS, **SETTINGS[name], **flags)
    assert len(loops) == 1 and found.keys() == expected.keys() and torch.equal(found.sequences, expected.sequences)
    for field in ("scores", "logits"):
        assert torch.equal(torch.stack(found[field]), torch.stack(expected[field]))
    assert found["cache"].get_seq_length() == expected["cache"].get_seq_length()


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 2},
        {"use_cache": False},
        {"tokenizer": tiny.tokenizer()},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_other_kinds_of_decoding_keep_transformers_loop(model, loops, settings):
    assert torch.equal(*both(model, IDS[:1], **settings)) and not loops


def test_a_chat_continues_from_its_cache(model, loops):
    first = model.generate(IDS[:1], max_new_tokens=5, return_dict_in_generate=True)
    history = torch.cat([first.sequences, IDS[1:2]], 1)
    continued = model.generate(history, max_new_tokens=8, cache=first["cache"])
    assert torch.equal(continued, model.generate(history, max_new_tokens=8)) and len(loops) == 3


class Recorder:
    def __init__(self):
        self.seen = []

    def put(self, tokens):
        self.seen.append(tokens.tolist())

    def end(self):
        self.seen.append("end")


@pytest.mark.parametrize("settings", [{}, {"prompt_lookup_num_tokens": 2}])
def test_a_streamer_sees_each_token_once(model, settings):
    streamers = Recorder(), Recorder()
    for method, streamer in zip((model.generate, type(model).generate.__get__(model)), streamers, strict=True):
        method(IDS[:1], max_new_tokens=6, streamer=streamer, **settings)
    assert streamers[0].seen == streamers[1].seen and streamers[0].seen[-1] == "end"


def test_a_callback_may_change_the_model_between_steps(model, loops):
    class Steer(tf.StoppingCriteria):
        def __call__(self, input_ids, scores):
            if input_ids.shape[1] == 10:
                self.hook = model.model.norm.register_forward_hook(lambda module, inputs, output: -output)
            if done := input_ids.shape[1] == 15:
                self.hook.remove()
            return done

    found, expected = both(model, IDS, stopping_criteria=[Steer()])
    assert torch.equal(found, expected) and found.shape[1] == 15 and len(loops) == 1
    assert not torch.equal(found, model.generate(IDS, max_new_tokens=8))


def test_a_hook_on_the_model_sees_every_step(model):
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    model.generate(IDS, min_new_tokens=4, max_new_tokens=4)
    assert len(calls) == 4


def test_autocast_keeps_transformers_loop(loops):
    model, _ = with_engine(lively(tiny.build("llama")))
    with torch.autocast("cpu"):
        assert torch.equal(*both(model, IDS, min_new_tokens=2)) and not loops


def test_threads_copy_one_prompts_cache_at_once(model):
    for _ in range(10):
        with torch.no_grad():
            cache = model(IDS)["cache"]
        with ThreadPoolExecutor(4) as threads:
            copies = list(threads.map(copy.deepcopy, [cache] * 4))
        assert all(torch.equal(other.layers[1].keys, cache.layers[1].keys) for other in copies)
