"""Converts a float model to a folder that mlx-lm or mlx-vlm loads."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from hfquant.architectures import language_model_of
from hfquant.checkpoint.reader import read_json
from hfquant.checkpoint.writer import write_json
from hfquant.errors import InputError
from hfquant.formats import Matrix
from hfquant.formats.blocks import BlockFormat
from hfquant.layers.experts import has_standard_experts
from hfquant.layers.geometry import Encoding
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.base import Job
from hfquant.methods.runtime_grids import RoundAffine
from hfquant.recipes.plan import Plan, make_plan
from hfquant.report.card import HERE
from hfquant.report.results import Packaging, Report
from hfquant.targets.ladders import GROUPS, GroupLadder
from hfquant.targets.mlx.config import Port, differences, mlx_config, require_support
from hfquant.targets.mlx.half import fits_float16
from hfquant.targets.mlx.places import places_of
from hfquant.targets.mlx.tensors import bits_of
from hfquant.targets.repacked import Repacked, Repacking

RUNGS = tuple(("affine", {"bits": bits, "group": group}) for bits in (2, 3, 4, 5, 6, 8) for group in GROUPS)
BATCHES_FOR_PEAKS = 4
TEXT_COMMANDS = f"""pip install mlx-lm
mlx_lm.generate --model {HERE} --prompt "Why is the sky blue?"
mlx_lm.server --model {HERE} --port 8080"""
IMAGE_COMMANDS = f"""pip install mlx-vlm
mlx_vlm.generate --model {HERE} --image photo.jpg --prompt "Describe this image." --max-tokens 100"""
SNIPPET = f"""from mlx_lm import generate, load

model_id = "{HERE}"
model, tokenizer = load(model_id)
prompt = "Why is the sky blue?"
if tokenizer.has_chat_template:
    prompt = tokenizer.apply_chat_template([{{"role": "user", "content": prompt}}], add_generation_prompt=True)
print(generate(model, tokenizer, prompt, max_tokens=100))"""


class MlxFolder(Repacked):
    @cached_property
    def port(self) -> Port:
        return Port.of(self.source.skeleton)

    def plan(self, weights: FloatWeights) -> Plan:
        require_support(weights, self.port)
        recipe = self.ladder(Path()).widest.recipe if self.recipe.searches else self.recipe
        if other := {recipe.method, *(rule.method or recipe.method for rule in recipe.rules)} - {"affine"}:
            raise InputError(
                f"Recipe {recipe.name} has method {min(other)}, which MLX does not read. Choose 2bit, 3bit, 4bit, "
                "5bit, 6bit, 8bit or auto, or write a recipe with `method: affine`."
            )
        plan = make_plan(weights, recipe)
        fitted = {job.weight.name: self._fitted(job, weights) for job in plan.jobs}
        if not (jobs := [job for job in fitted.values() if isinstance(job, Job)]):
            raise InputError(f"MLX can quantize no layer of this model: {next(iter(fitted.values()))}.")
        kept_float = plan.kept_float | {name: why for name, why in fitted.items() if isinstance(why, str)}
        known = {names[0] for names in weights.groups}
        return replace(plan, jobs=jobs, kept_float={name: why for name, why in kept_float.items() if name in known})

    def plan_with_values(self) -> Plan:
        plan = self.plan(weights := self.weights)
        if not (plan.needs_data and self._runs_in_float16):
            return plan
        halved = {
            name: own.to(torch.float16)
            for name, own in plan.plain_tensors().items()
            if own.dtype.is_floating_point and own.dtype.itemsize == 2
        }
        return self.plan(replace(weights, tensors=weights.tensors | halved, dtype="float16"))

    @cached_property
    def _runs_in_float16(self) -> bool:
        """Whether to write a bfloat16 model as float16. Towers, experts and convolutions hide some of their values."""
        weights, trunk = self.weights, language_model_of(self.source.skeleton)
        is_hidden = self.port.tower or any(
            has_standard_experts(own) or isinstance(own, nn.Conv1d) for own in trunk.modules()
        )
        if weights.dtype != "bfloat16" or is_hidden:
            return False
        calibration = self.brief_calibration(weights).thinned(BATCHES_FOR_PEAKS)
        return fits_float16(calibration, language_model_of(calibration.model))

    def _fitted(self, job: Job, weights: FloatWeights) -> Job | str:
        """Returns the job, with a narrower group if its rows need one, or the reason why its weight stays float."""
        trunk, method, module = language_model_of(weights.model), job.method, job.weight.uses[0].module
        assert isinstance(method, RoundAffine)
        if module is not weights.model.get_output_embeddings() and module not in trunk.modules():  # type: ignore[operator]
            return "a tower or a projector, which mlx-vlm also leaves in float"
        if "conv" in job.weight.kinds:
            return "MLX has no quantized convolution"
        if "position_embedding" in self.port.family.before and module is self.port.family.outer(
            trunk, "position_embedding"
        ):
            return "a small table, whose errors would reach every token"
        if not (groups := [group for group in GROUPS if group <= method.group and job.encoding.columns % group == 0]):
            return "its width is no whole number of groups"
        method = method.in_dtype(getattr(torch, weights.dtype)).model_copy(update={"group": max(groups)})
        return replace(job, method=method)

    def repacking(self, plan: Plan, to_write: bool) -> Repacking:
        weights, encodings = plan.float_weights, {job.weight.name: job.encoding for job in plan.jobs}
        places = places_of(weights, self.port)
        floats = (place.plain(weights.tensors[name]) for name, place in places.items() if name not in encodings)

        def pack(name: str, matrix: Matrix) -> dict[str, Tensor]:
            return places[name].packed(matrix, encodings[name].shape[:-2])

        settings = {layer: _settings(encoding) for name, encoding in encodings.items() for layer in places[name].layers}
        usual = dict(Counter(tuple(own.items()) for own in settings.values()).most_common(1)[0][0])
        quantization = usual | {layer: own for layer, own in settings.items() if own != usual}
        config = mlx_config(weights, self.source.raw_config, self.port) | self._stops
        config |= {"quantization": quantization, "quantization_config": quantization}  # the Hub reads the second
        plain = {key: tensor for own in floats for key, tensor in own.items()}
        caveats = list(differences(self.source.skeleton, self.port))
        return Repacking(config, plain, encodings, pack, lambda encoding: encoding.format.label, "mlx", caveats)

    @cached_property
    def _stops(self) -> dict[str, list[int]]:
        """mlx-lm stops only at a config's tokens, which may lack the one that the chat template ends a turn with."""
        with suppress(InputError):  # the model has no tokenizer
            return {"eos_token_id": stops} if (stops := self.source.client.stop_ids) else {}
        return {}

    def write(self, report: Report, folder: Path) -> None:
        super().write(report, folder)
        if (generation := folder / "generation_config.json").exists():
            write_json(generation, read_json(generation) | self._stops)

    def present(self, report: Report, repacking: Repacking) -> None:
        package = "mlx-vlm" if self.port.tower else "mlx-lm"
        report.usage = "" if self.port.tower else SNIPPET
        report.metadata["pipeline_tag"] = "image-text-to-text" if self.port.tower else "text-generation"
        report.packaging = Packaging(
            summary=f"It is in MLX's own format, so {package} and LM Studio run it on Apple silicon without hfquant.",
            commands=IMAGE_COMMANDS if self.port.tower else TEXT_COMMANDS,
            library="mlx",
            tags=["hfquant"],
            dropped_tags=["transformers", "pytorch", "text-generation-inference"],
        )

    def ladder(self, scratch: Path) -> GroupLadder:
        return GroupLadder(self, RUNGS, {"linear", "embedding", "experts"})


def _settings(encoding: Encoding) -> dict[str, Any]:
    format = cast(BlockFormat, encoding.format)
    return {"group_size": format.block, "bits": bits_of(format), "mode": "affine"}


TARGET = MlxFolder
