"""Runs the files in vLLM's CPU back end. HFQUANT_VLLM_PYTHON names the Python of an environment that has it."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import scheme_models
import tiny
import torch

import hfquant

PYTHON = os.environ.get("HFQUANT_VLLM_PYTHON")
CLIENT = Path(__file__).parents[2] / "helpers" / "vllm_client.py"
QUICK = {"calibration_tokens": 512, "sampled_text": False, "effort": "low"}
IDS = torch.randint(5, 200, (1, 40), generator=torch.Generator().manual_seed(0))

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="HFQUANT_VLLM_PYTHON is not set")]


@pytest.mark.parametrize("scheme", scheme_models.SCHEMES)
@pytest.mark.parametrize("kind", scheme_models.MODELS)
@torch.no_grad()
def test_vllm_is_nearer_to_what_the_card_measures_than_rounding_can_explain(kind, scheme, tmp_path):
    source = tiny.save(scheme_models.build(kind, torch.bfloat16), tmp_path / "source")
    folder = hfquant.convert(source, {"extends": scheme, **QUICK}, tmp_path / "out", benchmark=False).folder
    command = [PYTHON, CLIENT, folder, json.dumps(IDS[0].tolist()), tmp_path / "found.pt"]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"VLLM_CPU_KVCACHE_SPACE": "1"})
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
