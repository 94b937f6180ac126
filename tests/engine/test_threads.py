"""Calls from several Python threads at once, and the library's own threads, which it uses where there is no OpenMP."""

import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import tiny
import torch
from engine_checks import lively, ran_natively, with_engine

from hfquant.kernels.cpu import library

CALLERS = 4


@pytest.fixture(params=["torch's OpenMP", "its own threads"])
def team(request):
    before, c = torch.get_num_threads(), library.load_library()
    if request.param == "its own threads":
        c.hfquant_use_openmp(None, None, None)
    yield
    c.hfquant_use_openmp(*library._torchs_openmp())
    torch.set_num_threads(before)


def quantized(kind):
    return with_engine(lively(tiny.build(kind)), "int8-dynamic")[0]


def texts(count):
    return [torch.randint(5, tiny.VOCABULARY, (1 + i % 3, 1 + 13 * i % 50)) for i in range(count)]


def at_once(function, inputs):
    start = threading.Barrier(CALLERS)

    def prepare():
        torch.set_num_threads(2)
        start.wait(60)

    with ThreadPoolExecutor(CALLERS, initializer=prepare) as pool:
        return list(pool.map(torch.no_grad()(function), inputs))


@pytest.mark.parametrize("kind", ["bert", "llama"])
@torch.no_grad()
def test_any_number_of_threads_gives_the_same_bits(team, kind):
    model, inputs, results = quantized(kind), texts(4), []
    for count in (1, 2, 3, 7):
        torch.set_num_threads(count)
        results.append(torch.cat([model(ids)[0].flatten() for ids in inputs]))
    assert ran_natively(model) and all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("kind", ["bert", "llama"])
@torch.no_grad()
def test_concurrent_calls_from_the_very_first(team, kind):
    model, inputs = quantized(kind), texts(24)
    found = at_once(lambda ids: model(ids)[0], inputs)
    assert ran_natively(model) and all(torch.equal(y, model(ids)[0]) for y, ids in zip(found, inputs, strict=True))


def test_concurrent_generations_keep_their_own_caches(team):
    model, prompts = quantized("llama"), texts(8)

    def generate(ids):
        options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(ids, attention_mask=torch.ones_like(ids), **options).logits)

    found = at_once(generate, prompts)
    assert ran_natively(model) and all(torch.equal(y, generate(ids)) for y, ids in zip(found, prompts, strict=True))


@torch.no_grad()
def test_plain_and_native_calls_mix(team):
    """The first plain call for hidden states installs hooks, while other threads are in the engine or examining it."""
    model, calls = quantized("bert"), [(ids, i % 2 == 1) for i, ids in enumerate(texts(12))]

    def call(arguments):
        ids, is_plain = arguments
        result = type(model).forward(model, ids, output_hidden_states=True) if is_plain else model(ids)
        return torch.stack(result.hidden_states or [result[0]])

    found = at_once(call, calls)
    for y, arguments in zip(found, calls, strict=True):
        assert tiny.error(y, call(arguments)) < 0.01 if arguments[1] else torch.equal(y, call(arguments))


@pytest.mark.parametrize("team", ["its own threads"], indirect=True)
@torch.no_grad()
def test_its_own_threads_end_with_their_call(team):
    model, (ids,) = quantized("bert"), texts(1)
    torch.set_num_threads(4)
    model(ids)
    before = psutil.Process().num_threads()
    for _ in range(20):
        model(ids)
    assert ran_natively(model) and psutil.Process().num_threads() <= before + 3  # the last call's may be exiting


def test_a_bad_id_on_one_thread_ends_the_call_on_all(team):
    model, ids = quantized("bert"), torch.full((2, 40), 5)
    torch.set_num_threads(3)
    with torch.no_grad():
        expected = model(ids)[0]
        with pytest.raises(IndexError):
            model(ids.index_fill(1, torch.tensor([39]), tiny.VOCABULARY))
        assert torch.equal(model(ids)[0], expected) and ran_natively(model)
