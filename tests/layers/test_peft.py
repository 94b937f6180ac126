"""What PEFT does on a float model, it does on the quantized one."""

from functools import cache

import peft
import pytest
import tiny
import torch
from peft import LoraConfig
from peft_checks import WEIGHT_ONLY, adapt, assert_same, check_adapter

import hfquant
from hfquant.layers.swap import quantized_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ROWS = list(range(5, 200))
ATTENTION = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
ADAPTERS = {
    "tied rows": ("llama", LoraConfig(trainable_token_indices=ROWS)),
    "rows tied three ways": ("t5", LoraConfig(trainable_token_indices=ROWS)),
    "rows alone": ("masked", peft.TrainableTokensConfig(token_indices=ROWS)),
    "tied adapters": ("llama", LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True)),
    "tied copies": ("llama", LoraConfig(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "a broken tie": ("llama", LoraConfig(modules_to_save=["lm_head"])),
    "a parameter": ("llama", LoraConfig(target_modules=["v_proj"], target_parameters=["q_proj.weight"])),
    "experts": ("mixtral", LoraConfig(target_modules="all-linear")),
    "experts by pattern": ("mixtral", LoraConfig(target_modules=r".*\.(q_proj|w1|w2|w3)")),
    "dora": ("llama", LoraConfig(target_modules=["q_proj", "embed_tokens"], use_dora=True)),
    "pissa": ("llama", LoraConfig(init_lora_weights="pissa")),
    "convolutions": ("resnet", LoraConfig(target_modules=["convolution"])),
    "vera": ("llama", peft.VeraConfig(**ATTENTION)),
    "oft": ("llama", peft.OFTConfig(**ATTENTION)),
    "a trained copy": ("llama", peft.LNTuningConfig(**ATTENTION)),
    "prompt": ("llama", peft.PromptTuningConfig(**PROMPT, prompt_tuning_init="SAMPLE_VOCAB")),
    "prefix": ("gpt2", peft.PrefixTuningConfig(**PROMPT)),
    "shadow": ("llama", peft.ShadowConfig(task_type="CAUSAL_LM")),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def save(kind):
        folder = tmp_path_factory.mktemp(kind)
        hfquant.quantize(tiny.build(kind), WEIGHT_ONLY).save_pretrained(folder)
        return folder

    return save


def pair(folder):
    return hfquant.from_pretrained(folder), hfquant.from_pretrained(folder).dequantize()


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_trains_saves_and_merges_as_on_the_float_model(checkpoint, name, tmp_path):
    kind, config = ADAPTERS[name]
    check_adapter(checkpoint(kind), config, tmp_path)


@pytest.mark.parametrize("engine", ["0", "1"])
@pytest.mark.parametrize("name", ["tied rows", "tied adapters", "prompt", "prefix"])
def test_an_adapted_model_generates_the_same_scores(checkpoint, name, engine, monkeypatch):
    monkeypatch.setenv("HFQUANT_FUSE", engine)
    kind, config = ADAPTERS[name]
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    models = [adapt(base, config) for base in pair(checkpoint(kind))]
    assert_same(*(torch.stack(model.generate(**tiny.inputs(model), **options).logits) for model in models), name)


def test_only_the_merged_weights_turn_float_and_the_counts_are_the_float_models(checkpoint):
    model, reference = (adapt(base, LoraConfig(target_modules=["q_proj"])) for base in pair(checkpoint("llama")))
    assert model.get_nb_trainable_parameters() == reference.get_nb_trainable_parameters()
    before = len(list(quantized_weights(model)))
    assert len(list(quantized_weights(model.merge_and_unload()))) == before - 2


def test_new_tokens_are_trained_in_the_embedding_and_the_head(checkpoint, tmp_path):
    def extend(base):
        torch.manual_seed(0)
        base.resize_token_embeddings(tiny.VOCABULARY + 2, mean_resizing=False)
        return base

    model, reference = (extend(base) for base in pair(checkpoint("llama")))
    trained = adapt(reference, LoraConfig(trainable_token_indices=[5, tiny.VOCABULARY + 1]))
    trained.save_pretrained(tmp_path)
    assert_same(tiny.output(peft.PeftModel.from_pretrained(model, tmp_path)), tiny.output(trained), "new tokens")


@pytest.mark.parametrize("name", ["tied rows", "experts"])
def test_transformers_own_load_adapter(checkpoint, name, tmp_path):
    kind, config = ADAPTERS[name]
    adapt(pair(checkpoint(kind))[1], config).save_pretrained(tmp_path)
    models = pair(checkpoint(kind))
    for model in models:
        model.load_adapter(tmp_path)
    assert_same(*map(tiny.output, models), name)


def test_an_adapter_holds_no_codes_so_it_fits_a_base_of_another_format(checkpoint, converted, tmp_path):
    model = adapt(pair(checkpoint("llama"))[0], LoraConfig())
    model.save_pretrained(tmp_path, save_embedding_layers=True)
    models = (
        peft.PeftModel.from_pretrained(base, tmp_path) for base in pair(converted("llama", "cuda-int8-weight-only"))
    )
    assert_same(*map(tiny.output, models), "another format")


def test_a_convolution_that_holds_its_batch_norm_takes_no_adapter(converted):
    model = hfquant.from_pretrained(converted("resnet", "int8-static"))
    with pytest.raises(hfquant.InputError, match="fold_batch_norm"):
        peft.get_peft_model(model, LoraConfig(target_modules=["convolution"]))
