"""Calibration text that the model writes itself."""

import logging

import pytest
import tiny
import tiny_decoders
import torch
import transformers
from engine_checks import ran_natively

import hfquant
from hfquant.data.built_in import built_in_openings, built_in_text
from hfquant.hub.model_files import locate
from hfquant.methods.calibration import sampling
from hfquant.report.results import Report
from hfquant.tasks import task_for
from hfquant.workbench.sampled_text import complete_on_a_copy
from hfquant.workbench.source_model import DataOptions, SourceModel, open_source

RECIPE = {"extends": "int4", "calibration_tokens": 512}


def inputs_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, task_for(model, folder).inputs


def all_ids(folder, tmp_path, data=None, sampled=True):
    source = open_source(locate(folder), tmp_path, DataOptions(calibration=data), False)
    return [batch.arguments["input_ids"].tolist() for batch in source.calibration(512, sampled).batches]


def test_samples_keep_their_openings_and_follow_the_models_distribution(source):
    model, inputs = inputs_of(source("llama"))
    model.lm_head.weight.data *= 20  # so that its predictions are far from uniform
    model.generation_config.update(repetition_penalty=5.0, no_repeat_ngram_size=1, eos_token_id=list(range(100)))
    given = sampling.openings(inputs, 4096)
    ids = sampling.complete(model, given)
    written = given < 0
    assert torch.equal(ids[~written], given[~written]) and not written[:, 0].any() and written[:, -1].all()

    with torch.no_grad():
        top, likeliest = model(ids).logits[:, :-1][written[:, 1:]].softmax(1).max(1)
    # The times that the likeliest token is taken are a sum of Bernoulli variables.
    assert abs((likeliest == ids[written]).sum() - top.sum()) < 4 * (top * (1 - top)).sum().sqrt()


def test_chats_go_through_the_models_template(source):
    _, inputs = inputs_of(source("llama"))
    inputs.processor.chat_template = "[MASK] {{ messages[0].content }} [SEP]"
    starts = sampling.openings(inputs, 640)[:, 0]
    assert (starts == inputs.processor.mask_token_id).tolist() == [kind == "chat" for kind in sampling.KINDS]


def test_no_opening_is_in_the_probe_text():
    probe = " ".join(sample.value for sample in built_in_text("probe").items)
    openings = built_in_openings()
    assert openings.keys() == set(sampling.KINDS)
    assert not [text for texts in openings.values() for text in texts if text[:30] in probe]


def test_the_text_is_reused_until_the_weights_change(tmp_path, caplog):
    caplog.set_level(logging.INFO, "hfquant")
    first, other = (tiny.save(tiny.build("gpt2", seed), tmp_path / str(seed)) for seed in (5, 6))
    written = all_ids(first, tmp_path)
    assert all_ids(other, tmp_path) != written and "Reusing" not in caplog.text
    assert all_ids(first, tmp_path) == written and "Reusing" in caplog.text


def test_it_replaces_the_built_in_text_and_joins_the_users(source, tmp_path):
    folder, texts = source("llama"), ["the river is not the sea ."] * 30
    own, users = all_ids(folder, tmp_path), all_ids(folder, tmp_path, texts, sampled=False)
    assert torch.tensor(own).numel() == 512
    mixed = all_ids(folder, tmp_path, texts)
    given, written = mixed[: len(users)], mixed[len(users) :]
    assert given == users and written == own[: len(written)] and written
    assert 512 <= sum(torch.tensor(batch).numel() for batch in mixed) < 512 + torch.tensor(own[0]).numel()


def test_much_data_leaves_half_of_the_tokens_to_the_model(source, tmp_path):
    own, mixed = (all_ids(source("llama"), tmp_path, data) for data in (None, ["the river is not the sea ."] * 900))
    assert len(mixed) == len(own) and mixed[len(own) // 2 :] == own[: len(own) // 2]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({}, "512 tokens that the model wrote"), ({"sampled_text": False}, "hfquant's calibration text")],
)
def test_the_card_says_what_it_was_calibrated_on(source, tmp_path, changes, expected):
    folder = hfquant.convert(source("llama"), RECIPE | changes, tmp_path / "out", benchmark=False).folder
    assert Report.read(folder).calibration == expected


def test_a_model_that_cannot_generate_falls_back_with_a_warning(source, caplog):
    model, _ = inputs_of(source("llama"))
    model.prepare_inputs_for_generation = lambda *args, **kwargs: 1 / 0
    hfquant.quantize(model, RECIPE)
    assert "could not write text" in caplog.text and "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize("family", ["granitemoe", "lfm2"])
def test_a_model_with_float_routers_or_convolutions_samples_in_the_engine(family, tmp_path, monkeypatch):
    tiny_decoders.decoder(family).save_pretrained(tmp_path)
    source, complete, in_engine = SourceModel(locate(tmp_path)), sampling.complete, []

    def watched(model, *arguments):
        ids = complete(model, *arguments)
        in_engine.append(ran_natively(model))
        return ids

    monkeypatch.setattr(sampling, "complete", watched)
    complete_on_a_copy(source.float_weights, source.runnable, source.ranks, torch.tensor([[5, -1, -1]]))
    assert in_engine == [True]
