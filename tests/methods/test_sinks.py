"""The first token of a decoder's sequence, on which most queries rest, counts for more in attention's Hessian."""

import pytest
import tiny
import torch

import hfquant
from hfquant.methods.calibration.hessian import HessianSum, LayerInput
from hfquant.tasks import Batch

QUICK = {"extends": "int4-uniform", "calibration_tokens": 1024, "sampled_text": False, "effort": "low"}


def test_each_sequences_first_real_token_counts_as_a_quarter_of_it():
    mask = torch.tensor([[1] * 12, [0] * 4 + [1] * 8, [1] * 2 + [0] * 10])
    batch = Batch({"input_ids": mask, "attention_mask": mask}, [])
    weights = LayerInput(torch.nn.Linear(4, 4), torch.ones(3, 12, 4), batch).sink_weights()
    assert weights[:, 0].tolist() == [3] + [1] * 11 + [2] + [1] * 7 + [1, 1]


@pytest.mark.parametrize(
    ("kind", "layers"), [("llama", {"q_proj"}), ("gpt2", {"c_attn"}), ("bert", set())], ids=["llama", "gpt2", "bert"]
)
def test_a_conversion_favours_it_in_the_inputs_of_causal_attention_alone(kind, layers, source, monkeypatch, tmp_path):
    sizes, plain = [], LayerInput.sink_weights
    monkeypatch.setattr(
        LayerInput, "sink_weights", lambda given: sizes.append(given.module.weight.shape) or plain(given)
    )
    hfquant.convert(source(kind), QUICK, tmp_path / "out", benchmark=False)
    modules = tiny.build(kind).named_modules()
    assert set(sizes) == {module.weight.shape for name, module in modules if name.rpartition(".")[2] in layers}


def test_the_sink_is_twice_the_mean_first_token_by_the_length_of_its_sequence():
    x, total = torch.randn(2, 2, 12, 4).sign(), HessianSum()
    masks = torch.tensor([[[1] * 12, [0] * 4 + [1] * 8], [[1] * 6 + [0] * 6, [1] * 12]])
    for rows, mask in zip(x, masks, strict=True):
        batch = Batch({"input_ids": mask, "attention_mask": mask}, [])
        total.add(LayerInput(torch.nn.Linear(4, 4), rows, batch), has_sinks=True)
    total.mean("layer")
    expected = (12 * x[0, 0, 0] + 8 * x[0, 1, 4] + 6 * x[1, 0, 0] + 12 * x[1, 1, 0]) / 38
    torch.testing.assert_close(total.sink.cpu(), 2 * expected)
