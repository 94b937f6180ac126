"""What is particular to pq-additive. test_formats.py holds it to what every format promises."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matrices import encode, normal
from tiny import error

import hfquant
from hfquant import kernels
from hfquant.formats.pq import AdditivePq
from hfquant.layers.geometry import Encoding
from hfquant.methods.additive import round_sums
from hfquant.methods.training.centroids import TrainableWeight

every_block = pytest.mark.parametrize("block", [2, 4])


@every_block
def test_it_has_no_more_error_than_free_centroids(block):
    weight = normal(2048, 1024)  # free centroids would memorise a part of a small matrix
    additive, free = (encode("pq-additive", weight, block=block, additive=choice) for choice in (True, False))
    assert additive.format.nbytes(2048, 1024) <= free.format.nbytes(2048, 1024)
    assert error(additive.decode(), weight) < error(free.decode(), weight)


@pytest.mark.parametrize("recipe", ["pq-4bit", "pq-2bit"])
@pytest.mark.parametrize(
    ("columns", "options", "name"),
    [(128, {}, "pq-additive"), (136, {}, "pq"), (128, {"additive": False}, "pq"), (128, {"centroids": 16}, "pq")],
)
def test_the_recipes_use_it_wherever_it_takes_no_more_bytes(recipe, columns, options, name):
    layer = torch.nn.Linear(columns, 64)
    hfquant.quantize(torch.nn.Sequential(layer), {"extends": recipe, "options": options | {"feedback": False}})
    assert layer.matrix().format.name == name


@pytest.mark.parametrize("options", [{"block": 8}, {"centroids": 64}, {"plain": True}])
def test_a_codebook_that_cannot_be_additive_is_refused(options):
    with pytest.raises(hfquant.InputError, match="256 centroids and blocks of 2 or 4"):
        encode("pq-additive", normal(8, 64), **options)


@every_block
@pytest.mark.parametrize(("rows", "columns"), [(7, 64), (45, 200), (64, 576)])
def test_a_token_has_the_same_bits_alone_and_in_any_batch(block, rows, columns):
    matrix, x = encode("pq-additive", normal(rows, columns), block=block), normal(30, columns, seed=1)
    kernel = kernels.bind(matrix)
    assert error(whole := kernel.linear(x), x @ matrix.decode().T) < 0.02  # 7-bit activations add about 1.3%
    for tokens in (1, 2, 3, 12):
        assert torch.equal(kernel.linear(x[:tokens]), whole[:tokens])


@pytest.mark.parametrize("entries", [(23, 22), (127, 127)])  # a mirror image of -46, and a sum that wraps to -2
def test_a_sum_or_its_mirror_image_that_is_too_large_is_a_fault(entries):
    matrix = encode("pq-additive", normal(8, 64))
    matrix.parts["codebook"][0] = torch.tensor(entries)[:, None]
    assert "beyond ±45" in matrix.fault()


@settings(max_examples=20)
@given(seed=st.integers(0, 1000))
def test_rounding_a_codebook_moves_no_sum_by_more_than_one_and_a_whole_one_not_at_all(seed):
    codebook, sums = normal(4, 2, 16, seed=seed) * 20, AdditivePq().all_centroids
    rounded = round_sums(codebook)
    assert torch.equal(rounded, rounded.round()) and torch.equal(sums(round_sums(rounded)), sums(rounded))
    assert (sums(rounded) - sums(codebook)).abs().max() <= 1 + 1e-4
    assert (sums(rounded) - sums(codebook)).norm() <= (sums(codebook.round()) - sums(codebook)).norm() + 1e-4


@every_block
def test_trained_centroids_stay_additive_and_in_range(block):
    matrix = encode("pq-additive", normal(40, 136), block=block)
    weight = TrainableWeight(Encoding((40, 136), "out_in", matrix.format))
    weight.set(matrix.parts)
    assert torch.allclose(weight(), matrix.decode(), atol=1e-5)
    weight.changes["codebook"].data = matrix.parts["codebook"] / 800  # at its rate, half as large again
    parts = weight.final()
    assert matrix.format.fault(parts, 136) is None
    # Each of a sum's two entries moves by at most 1/2, and the rows' RMS is over 12.
    assert error(matrix.format.decode(parts, 136), weight().detach()) < 1 / 12
