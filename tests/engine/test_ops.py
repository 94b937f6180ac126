"""Each op against torch in float64, through Graph and Program, on every instruction set that this machine has."""

from contextlib import contextmanager
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import RECIPES, normal
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

import hfquant
from hfquant.engine.activations import ACTIVATIONS
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import UNLIMITED, Graph
from hfquant.engine.program import Program, Sizes
from hfquant.kernels import cpu
from hfquant.kernels.cpu import library

IN_TORCH = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
# The formats that a GPU rounds the inputs of run in the engine only as weights alone.
FORMATS = {name: recipe for name, recipe in RECIPES.items() if name != "fp8"}
FORMATS["row-int8"] = {"method": "row-int8", "options": {"weight_only": True}}
every_format = pytest.mark.parametrize("name", [*FORMATS, "float", "transposed float"])
batches, lengths = st.integers(1, 3), st.integers(1, 20)


@pytest.fixture(autouse=True, scope="module", params=library.supported())
def instruction_set(request):
    backend = library.Backend(library.load_library(), library.INSTRUCTION_SETS.index(request.param))
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(cpu, "backend", lambda: backend)
        yield
    layer_in.cache_clear()  # a layer keeps the kernel that it first bound


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run(build, **inputs):
    """`build` takes a graph and a value for each input. Float inputs are [batch, length, width]."""
    graph, values = Graph(), {}
    for name, x in inputs.items():
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        values[name] = graph.input(name, x.shape[2] if x.ndim == 3 else 1, x.dtype) if is_float else graph.input(name)
    return Program(graph, {"y": build(graph, **values)})(**inputs)["y"]


def split(graph, x, count):
    """Operands of one op must come from one input, so they travel side by side, and exact products part them."""
    picker = nn.Linear(x.width, x.width, bias=False)
    picker.weight.copy_(torch.eye(x.width))
    width = x.width // count
    return [graph.linear(x, picker, slice(i * width, (i + 1) * width)) for i in range(count)]


def assert_near(found, expected, tolerance=2e-6):
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance, equal_nan=True)


@cache
def layer_in(name, rows=75, columns=130):
    torch.manual_seed(0)
    if name in FORMATS:
        layer = hfquant.quantize(nn.Linear(columns, rows).eval(), FORMATS[name], calibration=[normal(200, columns)])
        assert layer.matrix().format.name == name
        return layer
    layer = nn.Linear(columns, rows) if name == "float" else Conv1D(rows, columns)
    layer.bias.normal_()
    return layer


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_activation_over_all_of_float32(activation):
    magnitudes = torch.cat([torch.linspace(0, 20, 4001), torch.logspace(-44, 38.5, 500)])
    x = torch.cat([magnitudes, -magnitudes, torch.tensor([torch.nan])])[None, None]
    found = run(lambda graph, x: graph.elementwise(x, activation=activation), x=x)
    assert_near(found, IN_TORCH[activation](x.double()), 1e-6)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_infinity_stays_one_where_the_activation_is_unbounded(activation):
    found = run(lambda graph, x: graph.elementwise(x, activation=activation), x=torch.full((1, 1, 2), torch.inf))
    assert (found == (1 if activation in ("tanh", "sigmoid") else torch.inf)).all()


@given(batch=batches, length=lengths, width=st.integers(2, 70), activation=st.sampled_from(ACTIVATIONS))
def test_elementwise_with_one_residual_for_the_batch(batch, length, width, activation):
    x, residual, factor = normal(batch, length, width), normal(1, length, width, seed=1), normal(batch, length, width)
    scale, bias = normal(2, width, seed=2)

    def build(graph, x, residual, factor):
        return graph.elementwise(x, 0.5, scale, bias, activation, residual, factor)

    expected = IN_TORCH[activation](0.5 * x.double() * scale + bias + residual) * factor
    assert_near(run(build, x=x, residual=residual, factor=factor), expected, 4e-6)


@given(batch=batches, length=lengths, width=st.integers(2, 200), bias=st.booleans(), affine=st.booleans())
def test_layer_norm(batch, length, width, bias, affine):
    norm, x = nn.LayerNorm(width, 0.01, affine, bias), normal(batch, length, width) + 1
    for seed, parameter in enumerate(norm.parameters()):
        parameter.copy_(normal(width, seed=seed + 1))
    found = run(lambda graph, x: graph.layer_norm(x, norm, residual=x), x=x)
    assert_near(found, norm.double()(x.double()) + x, 1e-5)


@given(length=lengths, heads=st.integers(1, 3), head_dim=st.integers(2, 140), offset=st.sampled_from([0.0, 1.0]))
def test_rms_norm_head_by_head(length, heads, head_dim, offset):
    x, weight = normal(2, length, heads * head_dim), normal(head_dim, seed=1)
    found = run(lambda graph, x: graph.rms_norm(x, weight, 0.01, weight_offset=offset), x=x)
    expected = F.rms_norm(x.double().unflatten(2, (heads, head_dim)), [head_dim], weight.double() + offset, 0.01)
    assert_near(found, expected.flatten(2))


def test_norms_of_extreme_tokens():
    x = normal(1, 7, 100) * torch.tensor([0, 1e-30, 1e15, 1, 1, 1, 1])[:, None]
    x[0, 3, 99], x[0, 4, 0], x[0, 5] = torch.nan, torch.inf, x[0, 5] + 1000
    # The mean of values near 1000 is off by a few times 1000 * 2^-24, where a sum of squares would lose it all.
    found = run(lambda graph, x: graph.layer_norm(x, nn.LayerNorm(100, 1e-12)), x=x)
    assert_near(found, F.layer_norm(x.double(), [100], eps=1e-12), 2e-4)
    found = run(lambda graph, x: graph.rms_norm(x, torch.ones(100), 1e-6), x=x)
    assert_near(found, F.rms_norm(x.double(), [100], eps=1e-6))


@given(batch=batches, length=lengths, count=lengths, from_end=st.booleans())
def test_take_tokens(batch, length, count, from_end):
    x, count = normal(batch, length, 5), min(count, length)
    found = run(lambda graph, x, kept: graph.take_tokens(x, kept, from_end), x=x, kept=Sizes(batch, count))
    assert torch.equal(found, x[:, -count:] if from_end else x[:, :count])


@given(batch=batches, length=lengths, half=st.integers(1, 40), unturned=st.integers(0, 9), shared=st.booleans())
def test_rope_at_far_positions(batch, length, half, unturned, shared):
    head_dim, frequencies = 2 * half + unturned, 1e4 ** -(torch.arange(half) / half)
    x, positions = normal(batch, length, 3, head_dim), (normal(1 if shared else batch, length) * 5e4).abs().long()

    def build(graph, x, positions):
        return graph.rope(x, graph.angles(positions, frequencies, 1.25), head_dim)

    turns = 1.25 * torch.exp(1j * (positions[..., None, None].float() * frequencies).double())
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * turns
    expected = torch.cat([turned.real, turned.imag, x[..., 2 * half :]], 3)
    assert_near(run(build, x=x.flatten(2), positions=positions), expected.flatten(2))


@pytest.mark.parametrize("name", sorted({*RECIPES, "float"} - {"int8-static"}))
def test_lookup(name):
    table = nn.Embedding(60, 130).eval()
    if name != "float":
        hfquant.quantize(table, RECIPES[name], calibration=[torch.arange(60)[None]])
        assert table.matrix().format.name == name
    weight = table.weight if name == "float" else table.matrix().decode()
    ids, addend = torch.tensor([[59, 0, 7]]), normal(2, 3, 130)
    found = run(lambda graph, ids, addend: graph.lookup(table, ids, addend, gain=0.5), ids=ids, addend=addend)
    assert_near(found, 0.5 * weight[ids].double() + addend)
    for bad in (-1, 60, 2**32):
        with pytest.raises(UnsupportedError, match="out of range"):
            run(lambda graph, ids: graph.lookup(table, ids), ids=torch.tensor([[1, bad]]))


@every_format
@pytest.mark.parametrize("tokens", [1, 2, 9, 50])
def test_a_product_equals_its_layer_and_so_do_some_of_its_rows(name, tokens):
    layer, x = layer_in(name), normal(1, tokens, 130)
    whole = run(lambda graph, x: graph.linear(x, layer), x=x)
    if name in FORMATS:  # tests/formats holds the layer to the format's definition
        assert torch.equal(whole, layer(x))
    else:
        assert_near(whole, x.double() @ (layer.weight.T if name == "float" else layer.weight).double() + layer.bias)
    rows = slice(16, 64) if name in ("trellis", "pq-additive") else slice(5, 70)  # these are read in whole strips
    assert torch.equal(run(lambda graph, x: graph.linear(x, layer, rows), x=x), whole[..., rows])


@pytest.mark.parametrize("name", ["int8", "int8-static", "float"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_epilogue_equals_the_same_steps_in_torch(name, activation):
    layer = layer_in(name, 70, 70)
    x, residual, factor = normal(1, 50, 70), normal(1, 50, 70, seed=1) * torch.logspace(-1, 3, 70), normal(1, 50, 70)

    def build(graph, operands):
        x, residual, factor = split(graph, operands, 3)
        return graph.linear(x, layer, activation=activation, residual=residual, factor=factor)

    product = run(lambda graph, x: graph.linear(x, layer), x=x).double()
    found = run(build, operands=torch.cat([x, residual, factor], 2))
    torch.testing.assert_close(found.double(), IN_TORCH[activation](product + residual) * factor, rtol=2e-6, atol=5e-6)


@every_format
def test_a_token_has_the_same_bits_in_any_batch_on_any_threads(name):
    layer, x, norm = layer_in(name), normal(1, 210, 130), nn.LayerNorm(75)

    def block(x):
        return run(lambda graph, x: graph.layer_norm(graph.linear(x, layer, activation="gelu"), norm), x=x)

    expected = block(x)
    for thread_count in (1, 2, 3, 5):
        with threads(thread_count):
            for count in (1, 2, 3, 7, 12, 13, 48, 49, 200):
                assert torch.equal(block(x[:, -count:]), expected[:, -count:]), (thread_count, count)


@every_format
@pytest.mark.parametrize("tokens", [2, 13])
def test_a_bad_token_spoils_no_other(name, tokens):
    layer, x = layer_in(name), normal(1, tokens, 130)
    clean = run(lambda graph, x: graph.linear(x, layer), x=x)
    for value in (torch.nan, torch.inf, 1e30, 1e-42):
        x[0, 0, 129] = x[0, 0, 5] = value
        y = run(lambda graph, x: graph.linear(x, layer), x=x)
        assert torch.equal(y[:, 1:], clean[:, 1:])
        if value != torch.inf:  # which int8-static clips
            assert y[0, 0].isnan().all() if value != value else y[0, 0].isfinite().all()


def attend(queries, keys, values, mask=None, bias=None, **options):
    """All are [batch, tokens, heads, head_dim]. There may be fewer queries than keys, and then they are the last."""
    head_dim = keys.shape[3]

    def build(graph, queries, keys_and_values, mask, bias=None):
        kv = graph.store_kv(*split(graph, keys_and_values, 2), mask, head_dim)
        return graph.attention(queries, kv, head_dim**-0.5, bias=bias, **options)

    inputs = {"queries": queries.flatten(2), "keys_and_values": torch.cat([keys, values], 2).flatten(2)}
    inputs |= {"mask": Sizes(*keys.shape[:2]) if mask is None else mask} | ({} if bias is None else {"bias": bias})
    return run(build, **inputs).view(queries.shape)


def attend_in_torch(queries, keys, values, mask, bias=None, before=UNLIMITED, after=UNLIMITED, softcap=0, eager=False):
    length, sharing = keys.shape[1], queries.shape[2] // keys.shape[2]
    keys, values = (x.double().repeat_interleave(sharing, 2) for x in (keys, values))
    scores = torch.einsum("bqhd,bkhd->bhqk", queries.double(), keys) * keys.shape[3] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    ahead = torch.arange(length) - torch.arange(length - queries.shape[1], length)[:, None]
    scores += 0 if bias is None else bias[:, ahead + length - 1]
    seen = mask[:, None, None].bool() & (ahead >= -before) & (ahead <= after)
    shares = scores.masked_fill(~seen, -torch.inf).softmax(3).where(seen.any(3, True), 1 / length if eager else 0)
    return torch.einsum("bhqk,bkhd->bqhd", shares, values)


@settings(max_examples=120)
@given(
    shape=st.tuples(batches, st.integers(1, 90), st.integers(1, 2), st.integers(2, 72)),
    queries=st.sampled_from([1, 5, 90]),
    sharing=st.integers(1, 4),
    masked=st.sampled_from(["none", "right", "left", "holes", "all"]),
    has_bias=st.booleans(),
    options=st.fixed_dictionaries(
        {},
        optional={
            "before": st.integers(0, 40),
            "after": st.sampled_from([0, 3, 20]),
            "softcap": st.just(1.5),
            "eager": st.just(True),
        },
    ),
)
def test_attention(shape, queries, sharing, masked, has_bias, options):
    batch, length, heads, head_dim = shape
    operands = normal(batch, min(queries, length), heads * sharing, head_dim, seed=1), *normal(2, *shape)
    places, edges = torch.arange(length), length // torch.arange(2, batch + 2)[:, None]
    shown = {"right": places < edges, "left": places >= edges, "holes": normal(batch, length) > 0}
    mask = shown.get(masked, torch.full((batch, length), masked == "none")).long()
    bias = normal(heads * sharing, 2 * length - 1, seed=2) if has_bias else None
    found = attend(*operands, None if masked == "none" else mask, bias, **options)
    assert_near(found, attend_in_torch(*operands, mask, bias, **options), 1e-5)


def test_attention_with_huge_scores_and_with_a_nan_query():
    queries, keys, values = normal(3, 2, 40, 2, 16)
    queries[0] *= 1e18
    queries[1, 7, 0, 3] = torch.nan
    mask = torch.ones(2, 40, dtype=torch.int64)
    assert_near(attend(queries, keys, values, after=0), attend_in_torch(queries, keys, values, mask, after=0), 1e-5)


@pytest.mark.parametrize("options", [{}, {"after": 0}, {"after": 0, "before": 20, "softcap": 2.0}])
def test_a_query_has_the_same_bits_in_any_batch_and_padding_on_any_threads(options):
    queries, (keys, values) = normal(3, 150, 4, 24, seed=1), normal(2, 3, 150, 2, 24)
    lengths = [150, 9, 70]
    mask = (torch.arange(150) < torch.tensor(lengths)[:, None]).long()
    together = attend(queries, keys, values, mask, **options)
    for thread_count, (item, length) in zip((2, 3, 5), enumerate(lengths), strict=True):
        own = [x[item : item + 1, :length] for x in (queries, keys, values)]
        with threads(thread_count):
            assert torch.equal(attend(*own, **options)[0], together[item, :length])
            assert torch.equal(attend(own[0][:, -1:], *own[1:], **options)[0, 0], together[item, length - 1])


@pytest.mark.parametrize(
    "x",
    [
        normal(1, 2, 9),
        normal(2, 8),
        normal(1, 0, 8),
        normal(1, 2, 8).double(),
        normal(1, 2, 8).to("meta"),
        normal(1, 2, 8).to_sparse(),
        [[[0.0] * 8]],
    ],
)
def test_a_wrong_input_never_reaches_c(x):
    graph = Graph()
    program = Program(graph, {"y": graph.elementwise(graph.input("x", 8, torch.float32))})
    with pytest.raises(UnsupportedError, match=r"^x "):
        program(x=x)


def test_inputs_may_be_views_and_results_outlive_the_next_call():
    graph, x = Graph(), normal(8, 6, 2).permute(2, 1, 0)[:, ::2]
    program = Program(graph, {"y": graph.elementwise(graph.elementwise(graph.input("x", 8, torch.float32), 2), 2)})
    first, longer = program(x=x)["y"], program(x=x.repeat(1, 500, 1))["y"]
    assert torch.equal(first, 4 * x) and torch.equal(longer, 4 * x.repeat(1, 500, 1))
