"""GPTQ for embedding tables."""

import tiny
import torch

import hfquant


def test_a_tables_error_moves_to_where_the_model_does_not_read():
    def error(effort):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(2048, 64), torch.nn.Linear(64, 8))  # it reads 8 directions of 64
        ids = torch.arange(2048).view(-1, 8)
        expected = model(ids)
        recipe = {"method": "pq", "rules": [{"kind": "linear", "skip": True}], "effort": effort}
        return tiny.error(hfquant.quantize(model, recipe, calibration=ids[:64].split(8))(ids), expected)

    with torch.no_grad():
        assert error("medium") < 0.75 * error("low")  # low effort runs no backward pass
