"""Runs in vLLM's own environment:  python vllm_client.py IDS_JSON FOLDER...

Beside each folder it saves FOLDER.pt, the log probabilities that follow each id but the last, or FOLDER.error.
"""

import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import torch

os.environ |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "TORCHDYNAMO_DISABLE": "1"}


def offer_more_kernels():
    """vLLM keeps these for CPUs with AMX, or for GPUs. They also run with AVX-512's bfloat16, only more slowly."""
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.platforms import PlatformEnum

    for experts in (cpu_moe.CPUExpertsFp8, cpu_moe.CPUExpertsInt4, cpu_moe.CPUExpertsInt8):
        experts._supports_current_device = staticmethod(lambda: True)
    linear.CPUFp8BlockScaledMMKernel.is_supported = classmethod(lambda *_: (True, None))
    linear._POSSIBLE_NVFP4_KERNELS[PlatformEnum.CPU] = [linear.EmulationNvFp4LinearKernel]


def run(folder, ids):
    try:
        limits = {"max_model_len": len(ids) + 1, "max_logprobs": -1, "max_num_seqs": 1}
        model = LLM(folder, dtype="bfloat16", enforce_eager=True, skip_tokenizer_init=True, **limits)
        wanted = SamplingParams(max_tokens=1, prompt_logprobs=-1, detokenize=False)
        rows = model.generate({"prompt_token_ids": ids}, wanted)[0].prompt_logprobs[1:]
        torch.save(torch.tensor([[row[token].logprob for token in sorted(row)] for row in rows]), f"{folder}.pt")
    except Exception:
        Path(f"{folder}.error").write_text(traceback.format_exc())


if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    offer_more_kernels()
    for folder in sys.argv[2:]:  # a process holds one engine, and a fork spares importing vLLM again
        child = multiprocessing.get_context("fork").Process(target=run, args=(folder, json.loads(sys.argv[1])))
        child.start()
        child.join()
