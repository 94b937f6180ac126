"""What was released keeps working: checkpoints, recipes and the public names.

The fixtures are never regenerated. A new format or format version adds one, with
`PYTHONPATH=tests/helpers python tests/test_promises.py NAME`.
"""

import inspect
import sys
import tempfile
from pathlib import Path
from typing import get_args

import pytest
import tiny
import torch
import transformers
from matrices import RECIPES
from safetensors.torch import load_file, save_file

import hfquant
from hfquant.checkpoint.manifest import FIRST_LOADED_BY, FORMAT_VERSION
from hfquant.formats import AnyFormat
from hfquant.targets.recipes import load_recipe

FIXTURES = Path(__file__).with_name("fixtures")
TRELLIS_WIDTHS = {"mlp.c_fc": 2, "mlp.c_proj": 4}  # besides the default 3. Each width has a layout of its own
FIXTURE_RECIPES = RECIPES | {
    "trellis": RECIPES["trellis"]
    | {"rules": [{"name": name, "method": "trellis", "options": {"bits": b}} for name, b in TRELLIS_WIDTHS.items()]},
    "pq-additive": RECIPES["pq-additive"]
    | {"rules": [{"name": "mlp", "method": "pq", "options": {"block": 4, "additive": True}}]},
    "trellis-5bit": {"method": "trellis", "options": {"bits": 5}},
}
PARAMETERS = {
    "set_kv_cache_bits": "model bits",
    "convert": "source recipe output revision push private calibration eval_data column label_column "
    "require max_size benchmark overwrite trust_remote_code",
    "quantize": "model recipe calibration",
    "from_pretrained": "pretrained_model_name_or_path kwargs",
    "save": "model path",
    "restore": "model path",
    "benchmark": "original quantized data",
    "export": "checkpoint to output overwrite",
    "explain": "model",
    "HfquantConfig": "recipe calibration",
    "EmbeddingCodec": "ranges",
    "IterativePQ": "model recipe calibration updates epochs",
    "QuantNoise": "model kind p bits update_step activations block",
}


@pytest.mark.parametrize("folder", sorted(FIXTURES.glob("v*/*")), ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_saved_checkpoint_still_gives_its_outputs(folder):
    saved = load_file(folder / "expected.tensors")
    found = hfquant.from_pretrained(folder)(input_ids=saved["ids"]).logits.detach()
    assert tiny.error(found, saved["logits"]) < 0.01
    assert load_recipe(folder / "hfquant_recipe.yaml").method


def test_every_format_has_a_fixture():
    formats = {format.name for format in get_args(get_args(AnyFormat)[0])}
    assert formats == RECIPES.keys() == FIRST_LOADED_BY.keys()
    assert FIXTURE_RECIPES.keys() == {path.name for path in (FIXTURES / f"v{FORMAT_VERSION}").iterdir()}


def test_the_public_surface():
    assert set(hfquant.__all__) == {*PARAMETERS, "HfquantError", "InputError", "CheckpointError", "RequirementError"}
    for name, parameters in PARAMETERS.items():
        assert (
            list(inspect.signature(getattr(hfquant, name)).parameters)[: len(parameters.split())] == parameters.split()
        )


def make_fixture(name):
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=40, n_embd=72, n_inner=24, n_layer=1, n_head=2, n_positions=8, initializer_range=0.1
    )
    config.bos_token_id = config.eos_token_id = 0
    ids, folder = torch.randint(40, (6, 8)), FIXTURES / f"v{FORMAT_VERSION}" / name
    with tempfile.TemporaryDirectory() as source:
        transformers.GPT2LMHeadModel(config).save_pretrained(source)
        hfquant.convert(source, FIXTURE_RECIPES[name], folder, calibration=[{"input_ids": ids}], benchmark=False)
    for path in folder.iterdir():
        if path.name not in ("config.json", "model.safetensors", "hfquant_recipe.yaml"):
            path.unlink()
    save_file(
        {"ids": ids[:2], "logits": hfquant.from_pretrained(folder)(ids[:2]).logits.detach()},
        folder / "expected.tensors",
    )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make_fixture(name)
