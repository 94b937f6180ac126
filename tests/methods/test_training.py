"""Iterative PQ and Quant-Noise."""

import contextlib
import copy
import logging
import os
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
from matrices import normal
from torch import nn

import hfquant
from hfquant.methods.training import loop

SMALL = {"extends": "pq-2bit", "options": {"centroids": 16}, "calibration_tokens": 1024}
ITERATIVE = SMALL | {"finetune": {"stages": 2, "updates": 60, "learning_rate": 1e-4}}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_training_between_stages_helps_and_resumes_to_the_same_bytes(source, tmp_path, monkeypatch, caplog):
    def convert(recipe, name):
        return hfquant.convert(source("llama"), recipe, tmp_path / name, benchmark=False, require="kl<9")

    with caplog.at_level(logging.INFO, "hfquant"):
        whole = convert(ITERATIVE, "whole")
    sizes = [float(message.split()[-2]) for message in caplog.messages if message.startswith("Stage")]
    assert len(sizes) == 2 and sizes[1] < sizes[0]
    one_shot = convert(SMALL, "one-shot").figures
    assert whole.figures["kl"] < 0.9 * one_shot["kl"] and whole.figures["megabytes"] == one_shot["megabytes"]

    step, steps = loop.Training._step, []

    def interrupted(self, *arguments):
        steps.append(1)
        if len(steps) in (8, 45):  # once in each stage
            raise KeyboardInterrupt
        step(self, *arguments)

    monkeypatch.setattr(loop, "SAVE_EVERY", 0)
    monkeypatch.setattr(loop.Training, "_step", interrupted)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            convert(ITERATIVE, "resumed")
    assert weights(convert(ITERATIVE, "resumed").folder) == weights(whole.folder)
    assert len(steps) == 60 + 2


def test_two_processes_share_the_work_and_one_writes(source, tmp_path):
    (tmp_path / "staged.yaml").write_text(str(SMALL | {"finetune": {"stages": 2, "epochs": 2, "tokens": 2048}}))
    # accelerate starts several CPU processes only through MPI, so this is the launcher that it uses for GPUs.
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [
        *launch,
        "-m",
        "hfquant",
        "convert",
        source("bert"),
        "--recipe",
        "staged.yaml",
        "-o",
        "out",
        "--no-benchmark",
    ]
    environment = os.environ | {
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "GLOO_SOCKET_IFNAME": "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Stage 2 of 2") == done.stdout.count("Saved in") == 1
    assert tiny.error(tiny.output(hfquant.from_pretrained(tmp_path / "out")), tiny.output(tiny.build("bert"))) < 0.3


def test_the_scheduler_in_a_users_own_loop():
    x, target = normal(64, 32), normal(64, 40, seed=1)

    def start():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 40))
        scheduler = hfquant.IterativePQ(
            model, SMALL | {"finetune": {"stages": ["0", "2"], "updates": 2}}, calibration=x, epochs=6
        )
        return model, scheduler, torch.optim.SGD(model.parameters(), 0.05)

    def train(model, scheduler, optimizer, epochs):
        for _ in range(epochs):
            scheduler.begin_epoch()
            scheduler.begin_update()
            optimizer.zero_grad()
            (model(x) - target).square().mean().backward()
            optimizer.step()

    model, scheduler, optimizer = start()
    train(model, scheduler, optimizer, 1)
    first = copy.deepcopy(model.hfquant_stages[0].final())
    train(model, scheduler, optimizer, 2)
    assert [bool(weight.is_set) for weight in model.hfquant_stages] == [True, False]
    other = start()
    other[0].load_state_dict(model.state_dict())
    other[1].load_state_dict(scheduler.state_dict())
    for run in ((model, scheduler, optimizer), other):
        train(*run, 3)
    trained = model(x)
    assert torch.equal(scheduler.finish()(x), other[1].finish()(x)) and tiny.error(model(x), trained) < 0.05
    assert torch.equal(model[0].weight_codes, first["codes"]) and not torch.equal(model[0].weight_scale, first["scale"])


def test_the_scheduler_as_a_trainer_callback(source, tmp_path):
    data = [{"input_ids": ids, "labels": ids} for ids in tiny.inputs(tiny.build("llama"))["input_ids"]] * 4

    def train(resume=None):
        model = transformers.AutoModelForCausalLM.from_pretrained(source("llama"))
        scheduler = hfquant.IterativePQ(model, ITERATIVE, updates=4)
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
        )
        transformers.Trainer(model, settings, train_dataset=data, callbacks=[scheduler.callback()]).train(resume)
        return model

    model = train()
    model.save_pretrained(tmp_path / "out")
    for other in (hfquant.from_pretrained(tmp_path / "out"), train(str(tmp_path / "checkpoint-3"))):
        assert torch.equal(tiny.output(other.eval()), tiny.output(model.eval()))
    assert model.lm_head.encodings["weight"].format.name == "int8" and model.model.embed_tokens.padding_idx == 0


def test_scalar_noise():
    torch.manual_seed(0)
    layer, identity = nn.Linear(64, 200, bias=False), torch.eye(64)
    with hfquant.QuantNoise(layer, p=0.3, bits=3, update_step=2, activations=False):
        noisy = layer(identity)
        assert float((noisy != layer.weight.T).float().mean()) == pytest.approx(0.3, abs=0.02)
        noisy.sum().backward()
        assert torch.equal(layer.weight.grad, torch.ones(200, 64))
        assert len(layer.eval()(identity).round(decimals=5).unique()) <= 8

        layer.weight.data *= 4
        peaks = []
        for _ in range(2):
            layer.train()(identity)
            peaks.append(layer.eval()(identity).max().item())
        assert peaks[1] > 3 * peaks[0]  # the range was refreshed on the second step, and not before
    assert torch.equal(layer(identity), layer.weight.T) and list(layer.state_dict()) == ["weight"]
    with hfquant.QuantNoise(layer, bits=3):
        assert len(layer(normal(5, 64)).round(decimals=4).unique()) <= 8


def test_block_noise_drops_whole_blocks_in_training_only():
    torch.manual_seed(0)
    embedding, ids = nn.Embedding(500, 32), torch.arange(500)
    with hfquant.QuantNoise(embedding, "block", p=0.2, block=8):
        dropped = (embedding(ids) == 0).view(500, 4, 8)
        assert torch.equal(dropped.any(2), dropped.all(2)) and float(dropped.float().mean()) == pytest.approx(
            0.2, abs=0.03
        )
        assert torch.equal(embedding.eval()(ids), embedding.weight)


@pytest.mark.parametrize("tied", [True, False])
def test_block_noise_on_a_head_ignores_what_its_rows_share(tied):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, tie_word_embeddings=tied)
    model, states = transformers.GPT2LMHeadModel(config), normal(8, 16)
    clean = model.lm_head(states).log_softmax(1)

    def noisy():
        torch.manual_seed(1)
        # A plain container has no `get_output_embeddings`, so only the tie marks its head.
        with hfquant.QuantNoise(nn.ModuleList([model]) if tied else model, "block", p=0.2):
            return model.lm_head(states).log_softmax(1)

    before = noisy()
    model.lm_head.weight.data += 5 * normal(1, 16, seed=1)  # changes no probability
    assert torch.allclose(noisy(), before, atol=1e-4) and not torch.allclose(before, clean, atol=1e-2)


def test_block_noise_follows_conv1ds_inputs_and_keeps_the_mean():
    torch.manual_seed(0)
    layer, identity = transformers.pytorch_utils.Conv1D(300, 32), torch.eye(32)
    nn.init.ones_(layer.weight)
    with hfquant.QuantNoise(layer, "block", p=0.2, block=8):
        blocks = layer(identity).detach().T.reshape(300, 4, 8)
    assert blocks.unique().tolist() == [0, 1.25] and torch.equal(blocks.amin(2), blocks.amax(2))
    assert float(blocks.mean()) == pytest.approx(1, abs=0.05)


def test_scalar_noises_ranges_keep_up_with_a_new_models_growth():
    torch.manual_seed(0)
    layer, identity = nn.Linear(64, 64, bias=False), torch.eye(64)
    first = layer.weight.detach().clone()
    with hfquant.QuantNoise(layer, p=1), torch.no_grad():
        for step in range(300):
            layer.weight.copy_(first * (1 + step / 60))
            rounded = layer(identity)
    assert tiny.error(rounded, layer.weight.detach().T) < 0.03


def test_training_with_noise_lowers_the_loss_after_quantizing():
    x = normal(4096, 16)
    labels = ((x @ normal(16, 8, seed=1)).relu() @ normal(8, 8, seed=2)).argmax(1)
    two_bits = {"bits": 2, "activations": False}

    def train(seed, kind, **noise):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
        optimizer, batches = torch.optim.Adam(model.parameters(), fused=True), torch.randint(3072, (500, 128))
        with hfquant.QuantNoise(model, kind, **noise) if kind else contextlib.nullcontext():
            for update, batch in enumerate(batches):
                optimizer.param_groups[0]["lr"] = 0.03 * (1 - update / len(batches))
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), labels[batch]).backward()
                optimizer.step()
        return model.eval()

    def loss(model):
        return nn.functional.cross_entropy(model(x[3072:]), labels[3072:]).item()

    def rounded(model):
        with hfquant.QuantNoise(model, **two_bits):
            return loss(model)

    def clustered(model):
        return loss(
            hfquant.quantize(copy.deepcopy(model), {"method": "pq", "options": {"plain": True, "centroids": 16}})
        )

    seeds = range(3)  # the gain of a single run varies too much
    plain = [train(seed, None) for seed in seeds]
    scalar = [train(seed, "scalar", p=0.5, **two_bits) for seed in seeds]
    block = [train(seed, "block", p=0.2) for seed in seeds]
    assert sum(map(rounded, scalar)) < 0.9 * sum(map(rounded, plain))
    assert sum(map(clustered, block)) < 0.9 * sum(map(clustered, plain))


@pytest.mark.parametrize(("kind", "noise", "loss"), [("resnet", "scalar", "task"), ("llama", "block", "distillation")])
def test_noise_as_a_recipes_step_ends_in_an_ordinary_format(source, images, converted, tmp_path, kind, noise, loss):
    recipe = {"method": "int8", "finetune": {"updates": 3, "noise": {"kind": noise}, "loss": loss}}
    folder = hfquant.convert(
        source(kind), recipe, tmp_path / "out", calibration=images if kind == "resnet" else None, benchmark=False
    ).folder
    assert len(weights(folder)) == len(weights(converted(kind))) and weights(folder) != weights(converted(kind))
    assert tiny.error(tiny.output(hfquant.from_pretrained(folder)), tiny.output(tiny.build(kind))) < 0.1
