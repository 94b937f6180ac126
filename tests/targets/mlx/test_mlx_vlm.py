"""MLX folders of vision-language models, held to mlx-vlm's own logits for a prompt with an image."""

import numpy as np
import pytest
import tiny
import torch
from tiny_decoders import VOCABULARY
from tiny_vision_language import prompts, vision_language
from transformers import AutoProcessor

import hfquant
from hfquant.architectures import vision_towers
from hfquant.errors import InputError
from hfquant.hub.model_files import locate
from hfquant.report.results import Report
from hfquant.targets.mlx.runtime import DecodedMlx
from hfquant.workbench.source_model import SourceModel

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")
mx.disable_compile()

NEAREST = {"extends": "8bit", "options": {"group": 32}}
FAMILIES = [name for name, tower in vision_towers().items() if tower.mlx]
TEXT = {"hidden_size": 64, "intermediate_size": 128}  # mlx-lm rounds the root of the first to bfloat16, for Gemma
DELTA_NET = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
CHANGES = {
    "gemma3": {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET | {"moe_intermediate_size": 32},
    "qwen3_vl_moe": {"mlp_only_layers": [], "moe_intermediate_size": 32},
}


@pytest.fixture
def mlx_vlm(monkeypatch):
    """Its models replace AutoProcessor's loader when they are imported, and later tests would get MLX's arrays."""
    monkeypatch.setattr(AutoProcessor, "from_pretrained", vars(AutoProcessor)["from_pretrained"])
    return pytest.importorskip("mlx_vlm")


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_mlx_vlm_computes_what_the_card_measures(family, tmp_path, mlx_vlm):
    model, arguments = vision_language(family, **TEXT | CHANGES.get(family, {})), prompts(family, batch=1)
    if family.startswith("qwen"):  # mlx-vlm finds an image by the token before it
        model.config.vision_start_token_id = arguments["input_ids"][0, 3] = VOCABULARY - 1
    if family == "mistral3":  # as in the published models
        model.config.vision_config.hidden_act = "silu"
    if family == "gemma3":  # likewise
        model.config.vision_config.vision_use_head = False
        del model.model.vision_tower.head
    model.save_pretrained(source := tmp_path / "source")
    folder = hfquant.convert(source, NEAREST, tmp_path / "out", benchmark=False).folder
    assert not [layer for layer in Report.read(folder).layers if "vis" in layer.name]
    measured = DecodedMlx(SourceModel(locate(source)), tmp_path).load(locate(folder))
    expected = measured(**arguments).logits

    given = {name: mx.array(x.numpy()) for name, x in arguments.items() if name != "attention_mask"}
    found = mlx_vlm.utils.load_model(folder)(given.pop("input_ids"), given.pop("pixel_values"), mask=None, **given)
    assert tiny.error(torch.from_numpy(np.array(found.logits)), expected) < 1e-3
    assert "mlx_vlm.generate --model ." in (folder / "README.md").read_text()
    if family not in ("idefics3", "smolvlm"):  # mlx-lm runs the others' language models alone
        text = arguments["input_ids"][:, 8:]
        found = mlx_lm.utils.load_model(folder)[0](mx.array(text.numpy()))
        assert tiny.error(torch.from_numpy(np.array(found)), measured(text).logits) < 1e-3


@pytest.mark.parametrize(
    ("family", "cause"), [("gemma3", "pooling head"), ("mistral3", "'gelu' activation"), ("llava", "cannot write")]
)
def test_a_tower_that_mlx_vlm_would_not_run_rightly_is_refused(family, cause, tmp_path):
    vision_language(family).save_pretrained(tmp_path / "source")
    with pytest.raises(InputError, match=cause):
        hfquant.convert(tmp_path / "source", NEAREST, tmp_path / "out", benchmark=False)
