"""PEFT adapters, which are merged into their base model, in float, before it is quantized.

A base that is itself quantized is decoded. The adapter was trained against those values, and not against the
float model that they came from.
"""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored, open_tensors, read_json
from hfquant.common.progress import log
from hfquant.errors import InputError, optional_package, some
from hfquant.hub.adapter_files import copy_adapter_files
from hfquant.hub.companions import companion_names
from hfquant.hub.licences import base_licence_caveats, cards_of
from hfquant.hub.model_files import ADAPTER_WEIGHTS, ModelFiles, locate
from hfquant.layers.view import WeightView
from hfquant.loader.skeleton import model_class, read_config

MERGE_TOLERANCE = 1e-2  # of the output's norm: far above float32's rounding, and below what an adapter changes
# The layers that end a head, and have a row for each label.
LABEL_LAYERS = ("classifier", "classifier.1", "classifier.out_proj", "classification_head.out_proj", "score")
HEADS = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


def is_adapter(files: ModelFiles) -> bool:
    return "adapter_config.json" in files.listing and not files.weight_names()


def base_of(adapter: ModelFiles) -> ModelFiles:
    settings = read_json(adapter.fetch(["adapter_config.json"])[0])
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
        raise InputError(f"The adapter_config.json of {adapter.name} names no base model. Set base_model_name_or_path.")
    if adapter.provenance.id and Path(name).expanduser().exists():
        raise InputError(
            f"{adapter.name} names a folder of this machine as its base. Download it, and check that path."
        )
    base = locate(name, None if Path(name).is_dir() else settings.get("revision"))
    base.require_model()
    return base


def has_quantized_base(adapter: ModelFiles) -> bool:
    return bool(_quantization_of(base_of(adapter)))


def _quantization_of(base: ModelFiles) -> dict[str, Any]:
    found = read_json(base.fetch(["config.json"])[0]).get("quantization_config")
    return found if isinstance(found, dict) else {}


def merge_adapter(adapter: ModelFiles, scratch: Path, trust_remote_code: bool) -> ModelFiles:
    """Saves the merged model to a folder in `scratch`, and returns its files under the adapter's name."""
    peft, base = optional_package("peft", "peft"), base_of(adapter)
    if not (weights := [name for name in ADAPTER_WEIGHTS if name in adapter.listing][:1]):
        raise InputError(f"{adapter.name} has no {ADAPTER_WEIGHTS[0]}.")
    indexes = [name for name in base.listing if name.endswith(".index.json") and "/" not in name]
    base.fetch(["config.json", *companion_names(base, trust_remote_code), *indexes, *base.weight_names()])
    log.info("Merging the adapter into %s", base.name)
    saved = {
        name.removeprefix("base_model.model."): stored for name, stored in open_tensors(adapter.fetch(weights)).items()
    }
    # PEFT warns of ties and of tensors that do not fit. `_merge` deals with both, and checks the outcome.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)  # a head that is in neither the base nor the adapter is initialised at random
        model = _load_base(base, adapter, saved, trust_remote_code)
        stored_dtype = model.dtype
        _fit_vocabulary(model, saved)
        try:
            merged = _merge(peft, model.to(torch.float32), adapter)
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError, NotImplementedError) as error:
            raise InputError(f"The adapter {adapter.name} cannot be merged into {base.name}: {error}") from None
    folder = scratch / "merged"
    merged.to(stored_dtype).save_pretrained(folder)
    copy_adapter_files(base, adapter, folder, trust_remote_code)
    sources = [adapter.provenance, base.provenance]
    if (quantized := _quantization_of(base)).get("quant_method") == "hfquant":
        sources.append(Manifest.parse(quantized).source)
    restrictions = {name: any(getattr(source, name) for source in sources) for name in ("private", "gated")}
    provenance = adapter.provenance.model_copy(update=restrictions)
    caveats = [f"Its source is an adapter, which was merged into {base.provenance.id or 'its base model'}."]
    caveats += base_licence_caveats(cards_of(locate(folder)))
    return ModelFiles(adapter.name, provenance, locate(folder).listing, folder, base=base.provenance, caveats=caveats)


def _load_base(
    base: ModelFiles, adapter: ModelFiles, saved: dict[str, Stored], trust_remote_code: bool
) -> PreTrainedModel:
    """Loads the base model with the head that the adapter was trained with.

    An hfquant base stays quantized for now, so that PEFT attaches the adapter just where it did in training.
    """
    config, settings = read_config(base.folder, trust_remote_code), read_json(adapter.folder / "adapter_config.json")
    quantized = _quantization_of(base)
    if "config.json" in adapter.listing:  # the adapter's own config holds its classifier's labels
        own = read_config(adapter.fetch(["config.json"])[0].parent, trust_remote_code)
        vars(own).pop("quantization_config", None)
        if quantized:
            own.quantization_config = quantized
        if rows := getattr(config.get_text_config(), "vocab_size", None):  # the base's tensors must fit as they load
            own.get_text_config().vocab_size = rows
        config = own
    for name in (f"{layer}.weight" for layer in LABEL_LAYERS):
        if name in saved and saved[name].shape[0] != config.num_labels:
            config.num_labels = saved[name].shape[0]

    # With no task type, PEFT records the class that it adapted.
    head = HEADS.get(settings.get("task_type")) or (settings.get("auto_mapping") or {}).get("base_model_class")
    cls: Any = getattr(transformers, str(head), None)
    if not (head in HEADS.values() or getattr(cls, "config_class", None) is type(config)):
        cls = model_class(config)
    options = {"config": config, "trust_remote_code": trust_remote_code, "ignore_mismatched_sizes": True}
    if not quantized or quantized.get("quant_method") == "hfquant":
        return cls.from_pretrained(base.folder, dtype="auto", **options)
    try:
        return cls.from_pretrained(base.folder, dtype="auto", **options).dequantize()
    except (ImportError, NotImplementedError, RuntimeError, ValueError) as error:
        raise InputError(
            f"The adapter's base, {base.name}, is quantized with {quantized.get('quant_method')}, and cannot be "
            f"decoded here. Set base_model_name_or_path to the float model. ({' '.join(str(error).split())[:300]})"
        ) from None


def _fit_vocabulary(model: PreTrainedModel, saved: dict[str, Stored]) -> None:
    """Resizes the base's embedding to the adapter's. One trained with added tokens holds the whole resized matrix."""
    try:
        tables = [table for table in (model.get_input_embeddings(), model.get_output_embeddings()) if table is not None]
    except NotImplementedError:
        return
    for path, module in model.named_modules(remove_duplicate=False):
        for name in (f"{path}.weight", f"{path}.base_layer.weight", f"{path}.token_adapter.base_layer.weight"):
            if name in saved and module in tables and saved[name].shape[0] != len(module.weight):
                model.resize_token_embeddings(saved[name].shape[0], mean_resizing=False)
                return


def _merge(peft: Any, model: PreTrainedModel, adapter: ModelFiles) -> PreTrainedModel:
    """Returns the model with the adapter merged in. Raises ValueError if its outputs differ from the unmerged ones."""
    settings = peft.PeftConfig.from_pretrained(str(adapter.folder))
    if settings.is_prompt_learning or settings.is_adaption_prompt:
        raise ValueError(f"{settings.peft_type.value} adds to the model's inputs, and changes no weight.")
    adapted = peft.PeftModel.from_pretrained(model, str(adapter.folder))
    # PEFT only warns of tensors that do not fit, and only this call returns them.
    report, prefix = adapted.load_adapter(str(adapter.folder), "default"), adapted.base_model.prefix
    if misfits := [*report.missing_keys, *(name for name in report.unexpected_keys if prefix in name)]:
        raise ValueError(f"its tensors do not match the model's layers, as with {some(misfits)}.")

    expected = _trial_output(adapted.eval().base_model.model)
    # An adapter on one side of a tie, such as the head, must not reach the other side when it is merged.
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    for module in model.modules():
        weight = getattr(module._modules.get("base_layer"), "weight", None)
        if weight is not None and (uses[id(weight)] > 1 or isinstance(weight, WeightView)):
            module.base_layer.weight = nn.Parameter(weight.detach().clone())
    # Merging may clear `tie_word_embeddings`, which also ties biases and scales T5's output, so it is put back. That
    # does not undo the merge: loading leaves the two sides of a tie apart if both are stored and they differ.
    tied = getattr(model.config, "tie_word_embeddings", None)
    merged = adapted.merge_and_unload(safe_merge=True)
    if tied:
        merged.config.tie_word_embeddings = tied
    if expected is not None and (_trial_output(merged) - expected).norm() > MERGE_TOLERANCE * expected.norm():
        raise ValueError(f"the merged weights give other outputs than {settings.peft_type.value} does unmerged.")
    return merged.dequantize() if getattr(merged, "hf_quantizer", None) else merged


@torch.no_grad()
def _trial_output(model: PreTrainedModel) -> Any:
    """Returns the output for 8 random tokens, or None if the model needs other inputs or rounds its activations."""
    if model.main_input_name != "input_ids" or getattr(model, "hf_quantizer", None):
        return None
    ids = torch.randint(
        len(model.get_input_embeddings().weight) // 2, (1, 8), generator=torch.Generator().manual_seed(0)
    )
    try:
        return model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))[0]
    except (AttributeError, TypeError, ValueError):  # it needs an image too
        return None
