"""Calibration a block at a time: what each layer sees, what is held meanwhile, resuming, and ranks."""

import copy
import gc
import json
import os
import subprocess
import sys
from dataclasses import replace

import gguf_models
import pytest
import tiny
import torch
from matrices import normal
from torch import nn

import hfquant
from hfquant.loader.float_weights import FloatWeights
from hfquant.methods.calibration import block_weights, journal, offloading, products, stages, walk
from hfquant.methods.calibration.sequential import encode_jobs
from hfquant.methods.ggml import RoundGgml
from hfquant.methods.int4 import RoundInt4
from hfquant.pipeline.in_memory import calibrator
from hfquant.recipes.plan import make_plan
from hfquant.report.results import Report
from hfquant.targets.recipes import load_recipe

DATA = [normal(3, 32, 64, seed=seed) for seed in range(4)]
RECIPE = {"extends": "int4", "calibration_tokens": 1024, "effort": "medium"}
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 192), nn.Linear(64, 192), nn.Linear(192, 64)

    def forward(self, x):
        return self.down(self.gate(x).sigmoid() * self.up(x))


class Block(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.first, self.second, self.habit = Branch(), Branch(), habit

    def forward(self, x, notes):
        if self.habit == "changes its input":
            x *= 2
        if self.habit == "changes its arguments":
            x = x * notes.pop()
        x = self.first(x).add_(x) if self.habit == "changes a result" else x + self.first(x)
        x = x + self.first(2 * x) if self.habit == "repeats a branch" else x
        return x + self.second(x)


class Stack(nn.Module):
    def __init__(self, habit=None, depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.habit = nn.ModuleList(Block(habit) for _ in range(depth)), habit

    def forward(self, x):
        x, notes = x.clone(), [3, 2, 1, 2]
        for block in self.blocks:
            x = block.second(x + block.first(x)) if self.habit == "is not called" else block(x, notes)
        return x


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize(
    "habit",
    [None, "changes its input", "changes its arguments", "changes a result", "is not called", "repeats a branch"],
)
def test_each_hessian_is_of_the_inputs_that_the_finished_model_gives(habit, on_disk, monkeypatch):
    monkeypatch.setattr(block_weights, "KERNEL_PAYS_FROM", 0)
    monkeypatch.setattr(walk, "SHARE_OF_MEMORY", 0 if on_disk else 1)
    seen, inputs, encode = {}, {}, RoundInt4.encode
    monkeypatch.setattr(
        RoundInt4, "encode", lambda self, job, h: encode(self, job, seen.setdefault(job.weight.layer, h))
    )
    model = hfquant.quantize(Stack(habit), "int4", calibration=DATA)
    for name in seen:
        model.get_submodule(name).register_forward_pre_hook(lambda _, x, name=name: inputs.update({name: x[0].clone()}))
    with torch.no_grad():
        model(torch.cat(DATA))
    shares = seen["blocks.1.second.gate"] is seen["blocks.1.second.up"]  # as only layers in one block can
    assert len(seen) == 18 and shares == (habit in (None, "changes a result", "repeats a branch"))
    for name, x in inputs.items():
        x = x.flatten(0, 1).double()
        is_from_the_float_model = habit == "repeats a branch" and ".first." in name
        assert is_from_the_float_model or tiny.error(seen[name], x.T @ x / len(x)) < 1e-4, name


def test_no_batch_runs_on_past_the_last_quantized_block():
    model, calls = nn.Sequential(Stack(), nn.Softmax(-1)), []
    model[1].register_forward_pre_hook(lambda *_: calls.append(1))
    counts = []
    for correct_drift in (False, True):
        calls.clear()
        recipe = RECIPE | {"options": {"correct_drift": correct_drift}}
        hfquant.quantize(copy.deepcopy(model), recipe, calibration=DATA)
        counts.append(len(calls))
    assert counts[0] == counts[1] > 0  # those of the trace and the gradients


def test_a_hidden_states_pages_are_reused_only_once_no_view_of_it_is_left():
    pages, values = offloading.OwnPages(), [normal(512, 256, seed=seed) for seed in range(3)]
    row = pages.keep(values[0])[0]
    second, address = pages.keep(values[1]), row.data_ptr()
    assert torch.equal(row, values[0][0])
    del row
    third = pages.keep(values[2])
    assert third.data_ptr() == address and torch.equal(second, values[1]) and torch.equal(third, values[2])


def test_only_hidden_states_are_held_whatever_the_depth(monkeypatch):
    def held(depth):
        counts, encode = [], RoundInt4.encode

        def counting(self, job, hessian):
            if job.weight.layer == f"blocks.{depth - 1}.second.down":
                tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape[:2] == (5, 7)]
                counts.extend(len({x.data_ptr() for x in tensors if x.shape[2] == width}) for width in (64, 192))
            return encode(self, job, hessian)

        with monkeypatch.context() as patch:
            patch.setattr(RoundInt4, "encode", counting)
            hfquant.quantize(
                Stack(depth=depth), "int4", calibration=[normal(5, 7, 64, seed=seed) for seed in range(12)]
            )
        return counts

    (shallow, wide), (deep, _) = held(2), held(5)
    assert deep == shallow and wide <= 2  # those of the last batch, in each path


def test_the_table_and_the_head_are_not_held_while_a_block_is_rounded(tmp_path, monkeypatch):
    shape = gguf_models.save(tmp_path / "source", "llama", vocab_size=777).lm_head.weight.shape
    counts, encode = [], RoundInt4.encode

    def counting(self, job, hessian):
        if job.weight.layer.endswith("0.mlp.down_proj"):
            gc.collect()
            counts.append(sum(type(x) is torch.Tensor and x.shape == shape and x.is_cpu for x in gc.get_objects()))
        return encode(self, job, hessian)

    monkeypatch.setattr(RoundInt4, "encode", counting)
    monkeypatch.setattr(block_weights, "KERNEL_PAYS_FROM", 0)  # so that, as in a large model, stand-ins do the work
    monkeypatch.setattr("hfquant.methods.calibration.stand_in.MOST_BITS", 32)
    hfquant.convert(tmp_path / "source", RECIPE, tmp_path / "out", benchmark=False)
    assert counts == [0]


def test_a_drift_of_the_outputs_corrects_as_that_of_the_inputs_does(monkeypatch):
    monkeypatch.setattr(block_weights, "KERNEL_PAYS_FROM", 0)
    corrected, correct = {}, stages.correct_drift

    def recording(job, correction, is_of_outputs):
        corrected[job.weight.layer] = (
            (result := correct(job, correction, is_of_outputs)).stored.load().clone(),
            is_of_outputs,
        )
        return result

    monkeypatch.setattr(stages, "correct_drift", recording)
    source = Stack(depth=1)
    model = hfquant.quantize(copy.deepcopy(source), {"method": "int4", "effort": "high"}, calibration=DATA)
    inputs = []
    for one in (source, model):
        one.blocks[0].second.down.register_forward_pre_hook(lambda _, x: inputs.append(x[0].flatten(0, 1).double()))
        with torch.no_grad():
            one(torch.cat(DATA))
    (x, q), weight = inputs, source.blocks[0].second.down.weight.detach().double()
    ridge = 16 * 192 / len(q) * q.square().sum(0).mean() * torch.eye(192)
    found, is_of_outputs = corrected["blocks.0.second.down"]
    assert is_of_outputs and tiny.error(found - weight, weight @ (x - q).T @ q @ (q.T @ q + ridge).inverse()) < 0.01


def test_stand_ins_lose_little_beside_four_bits(monkeypatch):
    """They have 1/100 of the squared error of int4, so the two results differ only as two roundings do."""
    monkeypatch.setattr(block_weights, "KERNEL_PAYS_FROM", 0)
    monkeypatch.setattr(products, "INTEGERS_PAY_FROM", 0)
    data, errors = [normal(8, 128, 64, seed=seed) for seed in range(4)], []
    for effort in ("medium", "high"):
        model = hfquant.quantize(Stack(), {"method": "int4-uniform", "effort": effort}, calibration=data)
        with torch.no_grad():
            errors.append(tiny.error(model(DATA[0]), Stack()(DATA[0])))
    assert errors[0] < 1.1 * errors[1]


@pytest.fixture
def rounded(monkeypatch):
    """The weights that were rounded by GPTQ. A name in `stops` interrupts the conversion there, once."""
    names, stops = [], set()
    for method in (RoundInt4, RoundGgml):

        def encode(self, job, hessian, real=method.encode):
            if hessian is not None and job.weight.name in stops:
                stops.clear()
                raise KeyboardInterrupt
            names.extend([job.weight.name] * (hessian is not None))
            return real(self, job, hessian)

        monkeypatch.setattr(method, "encode", encode)
    return names, stops


def weights_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix in (".safetensors", ".gguf")}


@pytest.mark.parametrize("seconds", [0, 1e9], ids=["from hidden states", "from codes"])
@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5", "gguf"])
def test_an_interrupted_conversion_goes_on_and_gives_the_same_bytes(
    source, tmp_path, monkeypatch, rounded, kind, seconds
):
    """T5's decoder reads the encoder's result, which skipping has turned to NaN, so its blocks are run again."""
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_STATES", seconds)
    (names, stops), recipe, folder = rounded, RECIPE, tmp_path / "source"
    if kind == "gguf":
        recipe = {"to": "gguf", "types": ["Q4_0"], "calibration_tokens": 1024, "effort": "medium"}
        gguf_models.save(folder, "llama")
    else:
        folder = source(kind)
    whole, order = hfquant.convert(folder, recipe, tmp_path / "whole", benchmark=False).folder, names.copy()
    last_block = [name for name in order if ".1." in name and "embed" not in name][-2]
    stops.add(last_block)
    with pytest.raises(KeyboardInterrupt):
        hfquant.convert(folder, recipe, tmp_path / "out", benchmark=False)
    saved = journal.progress_folder(tmp_path / "out")
    assert (
        bool(list(saved.rglob(journal.STATES))) == (seconds == 0 and kind != "t5") and not (tmp_path / "out").exists()
    )
    names.clear()
    assert weights_in(hfquant.convert(folder, recipe, tmp_path / "out", benchmark=False).folder) == weights_in(whole)
    assert order[0] not in names and last_block in names and not saved.exists()


def test_a_skipped_block_whose_result_is_read_later_is_run_again(tmp_path, monkeypatch, rounded, caplog):
    class UNet(Stack):
        def forward(self, x):
            early = self.blocks[0](x, None)
            return self.blocks[3](self.blocks[2](self.blocks[1](early, None), None) + early, None)

    def convert(folder):
        calibration = replace(calibrator(model, DATA)(1), saved_in=lambda: folder)
        return {job.weight.name: parts["codes"].tolist() for job, parts in encode_jobs(jobs, lambda: calibration)}

    monkeypatch.setattr(journal, "SECONDS_BETWEEN_STATES", 0)
    caplog.set_level("INFO", "hfquant")
    jobs = make_plan(FloatWeights.in_memory(model := UNet(depth=4)), load_recipe("int4")).jobs
    rounded[1].add("blocks.2.first.up.weight")
    with pytest.raises(KeyboardInterrupt):
        convert(tmp_path)
    assert convert(tmp_path) == convert(None) and "Running the finished blocks again" in caplog.text


@pytest.mark.parametrize("change", ["weights", "data", "recipe", "damage"])
def test_progress_from_other_inputs_is_never_used(tmp_path, rounded, change):
    (names, stops), folder = rounded, tiny.save(tiny.build("llama"), tmp_path / "source")
    stops.add("model.layers.1.mlp.down_proj.weight")
    with pytest.raises(KeyboardInterrupt):
        hfquant.convert(folder, RECIPE, tmp_path / "out", benchmark=False)
    saved = journal.progress_folder(tmp_path / "out")
    if change == "weights":
        tiny.save(tiny.build("llama", 1), folder)
    for file in saved.rglob("0.safetensors") if change == "damage" else ():
        file.write_bytes(file.read_bytes()[:-9])
    recipe = RECIPE | ({"options": {"damping": 0.2}} if change == "recipe" else {})
    names.clear()
    data = ["the river is not the sea ."] * 9 if change == "data" else None
    hfquant.convert(folder, recipe, tmp_path / "out", benchmark=False, calibration=data)
    assert "model.layers.0.mlp.down_proj.weight" in names and not saved.exists()


def test_a_full_disk_is_named_and_keeps_the_finished_blocks(source, tmp_path, monkeypatch, rounded):
    def filling(tensors, path, real=journal.save_file):
        if path.name == "1.safetensors":
            raise OSError(28, "No space left on device")
        real(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(hfquant.HfquantError, match=r"No space left.*same command"):
        patch.setattr(journal, "save_file", filling)
        hfquant.convert(source("llama"), RECIPE, tmp_path / "out", benchmark=False)
    rounded[0].clear()
    hfquant.convert(source("llama"), RECIPE, tmp_path / "out", benchmark=False)
    assert {name.split(".")[2] for name in rounded[0] if "layers" in name} == {"1"}


def test_a_conversion_that_is_stopped_after_its_last_block_rounds_nothing_again(source, tmp_path, monkeypatch, rounded):
    def interrupt(*_):
        raise KeyboardInterrupt

    recipe = RECIPE | {"rules": [{"kind": "embedding", "skip": True}]}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("hfquant.targets.native.target.check_written", interrupt)
        hfquant.convert(source("llama"), recipe, tmp_path / "out", benchmark=False)
    rounded[0].clear()
    monkeypatch.setattr(walk, "started", None)
    hfquant.convert(source("llama"), recipe, tmp_path / "out", benchmark=False)
    assert not rounded[0]


def test_progress_that_nobody_went_on_with_is_removed(tmp_path):
    old, recent = (journal.progress_folder(tmp_path / name) for name in ("old", "recent"))
    for folder in (old, recent):
        (folder / "model" / "steps").mkdir(parents=True)
        os.utime(folder, (0, 0))
    os.utime(old / "model" / "steps", (0, 0))
    with journal.removed_on_success(journal.progress_folder(tmp_path)):
        assert recent.exists() and not old.exists()


def test_two_ranks_share_a_mixtures_calibration_and_one_writes(source, tmp_path):
    """Their sums differ from one process's in the last bits. Codes then differ, and each layer's error hardly does."""
    (tmp_path / "recipe.yaml").write_text(json.dumps(RECIPE))
    launch = "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    convert = "convert", source("mixtral"), "--recipe", "recipe.yaml", "--no-benchmark", "--device", "cpu", "-o", "two"
    environment = os.environ | {"HF_ASSETS_CACHE": str(tmp_path / "assets"), "GLOO_SOCKET_IFNAME": LOOPBACK}
    command = sys.executable, "-m", "torch.distributed.run", *launch, "-m", "hfquant", *map(str, convert)
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved in") == 1 and not list((tmp_path / "assets").glob("hfquant/progress/*"))
    alone = hfquant.convert(source("mixtral"), RECIPE, tmp_path / "one", benchmark=False).folder
    errors = [{layer.name: layer.error for layer in Report.read(folder).layers} for folder in (alone, tmp_path / "two")]
    assert errors[1] == pytest.approx(errors[0], rel=0.1)
