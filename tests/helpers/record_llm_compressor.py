"""Records the names, shapes, dtypes and schemes that llm-compressor writes for the tiny models in `scheme_models`.

Run it in an environment that has llmcompressor:  python tests/helpers/record_llm_compressor.py
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import scheme_models
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

RECORD = Path(__file__).parents[1] / "fixtures" / "llm_compressor.json"
PRESETS = {"FP8": "FP8_DYNAMIC"}  # its own FP8 has one static scale for each tensor
SIDES = ("weights", "input_activations")
ROUNDING_KEYS = ("num_bits", "type", "symmetric", "strategy", "dynamic", "group_size", "block_structure", "scale_dtype")


def summary(folder):
    """What a loader depends on. Layers that are left in float are known by their tensors."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    (group,) = config["config_groups"].values()
    roundings = {side: group[side] and {key: group[side].get(key) for key in ROUNDING_KEYS} for side in SIDES}
    tensors = {
        name: f"{x.dtype} {list(x.shape)}" for name, x in sorted(load_file(folder / "model.safetensors").items())
    }
    status = {key: config[key] for key in ("quant_method", "quantization_status", "format")}
    return {**status, "targets": group["targets"], **roundings, "tensors": tensors}


def recorded(kind, scheme):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    with tempfile.TemporaryDirectory() as scratch:
        source, result = Path(scratch, "source"), Path(scratch, "result")
        scheme_models.build(kind, torch.bfloat16).save_pretrained(source)
        words = Tokenizer(models.WordLevel({"a": 0}, "a"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a").save_pretrained(source)
        ignored = ["lm_head", r"re:.*\.(gate|router)$"]
        recipe = QuantizationModifier(targets="Linear", scheme=PRESETS.get(scheme, scheme), ignore=ignored)
        ids = torch.arange(1, 33)
        data = torch.utils.data.DataLoader([{"input_ids": ids, "attention_mask": torch.ones_like(ids)}])
        oneshot(model=str(source), recipe=recipe, dataset=data if scheme == "NVFP4" else None, output_dir=str(result))
        return summary(result)


if __name__ == "__main__":
    cases = {f"{kind} {name}": recorded(kind, name) for kind in scheme_models.MODELS for name in scheme_models.SCHEMES}
    lines = [
        f"{json.dumps(key)}: {json.dumps(value)}"
        for key, value in {"version": version("llmcompressor"), **cases}.items()
    ]
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
