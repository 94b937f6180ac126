"""Runs the files in vLLM's CPU back end. HFQUANT_VLLM_PYTHON names the Python of an environment that has it."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path

import gguf_models
import pytest
import scheme_models
import tiny
import torch

import hfquant
from hfquant.hub.model_files import locate
from hfquant.targets.compressed_tensors.runtime import AsInVllm
from hfquant.workbench.source_model import SourceModel

PYTHON = os.environ.get("HFQUANT_VLLM_PYTHON")
CLIENT = Path(__file__).parents[2] / "helpers" / "vllm_client.py"
QUICK = {"calibration_tokens": 512, "sampled_text": False, "effort": "low"}
IDS = torch.randint(5, 200, (1, 40), generator=torch.Generator().manual_seed(0))

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="HFQUANT_VLLM_PYTHON is not set")]


BY_BLOCK = [{"name": "layers.0", "method": "row-int8"}, {"name": "2.mlp.experts", "skip": True}]
DEEPER = scheme_models.ROUTED | {"num_hidden_layers": 3, "moe_intermediate_size": 128, "num_experts_per_tok": 4}
MODELS = {kind: partial(scheme_models.build, kind) for kind in scheme_models.MODELS}
MODELS["deeper"] = partial(gguf_models.build, "qwen3_moe", **DEEPER, bos_token_id=1, eos_token_id=2, pad_token_id=0)
# vLLM has no CPU kernel for the other schemes, nor for experts in FP8.
CASES = {
    **{f"llama-{name}": ("llama", {"extends": name}) for name in ("W4A16", "W8A8", "FP8", "FP8_BLOCK", "NVFP4")},
    **{
        f"{kind}-{name}": (kind, {"extends": name})
        for kind in ("granitemoe", "mixtral", "qwen3_moe")
        for name in ("W4A16", "W8A8", "FP8_BLOCK")
    },
    "head": ("llama", {"extends": "W4A16", "rules": [{"kind": "head", "method": "int4-uniform"}]}),
    "by-block": ("deeper", {"extends": "W4A16", "rules": BY_BLOCK}),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A folder with each source and each case's files, and beside each what vLLM made of it."""
    root = tmp_path_factory.mktemp("vllm")
    for kind, build in MODELS.items():
        tiny.save(build().bfloat16(), root / kind)
    for name, (kind, recipe) in CASES.items():
        hfquant.convert(root / kind, recipe | QUICK, root / name, benchmark=False)
    subprocess.run([PYTHON, CLIENT, json.dumps(IDS[0].tolist()), *(root / name for name in MODELS | CASES)], check=True)
    return root


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_vllm_is_as_close_to_the_source_as_the_card_says(name, served):
    """Roundings of activations tip differently in bfloat16, so the two are alike in the size of their errors alone."""
    kind, failure = CASES[name][0], served / f"{name}.error"
    assert not failure.exists(), failure.read_text()
    source = SourceModel(locate(served / kind))
    expected = source.load(served / kind)(IDS).logits[0, :-1].log_softmax(-1)
    measured = AsInVllm(source, served).load(locate(served / name))(IDS).logits[0, :-1].log_softmax(-1)
    in_vllm, of_bfloat16 = (torch.load(served / f"{folder}.pt") - expected for folder in (name, kind))
    assert in_vllm.std() <= (measured - expected).std() * 1.1 + of_bfloat16.std()
