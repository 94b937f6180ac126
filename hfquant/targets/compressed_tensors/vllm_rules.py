"""What vLLM asks of a compressed-tensors checkpoint beyond the layout itself. Read from the source of vLLM 0.36.0.

vLLM builds its own modules for each architecture, and looks each one's name up in `ignore` and then in `targets`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel

from hfquant.architectures import architecture_of, language_model_of
from hfquant.architectures.base import SAME_INPUT, Role, Vllm

# The roles that vLLM joins into one matrix, which has one scheme.
FUSED_ROLES: tuple[tuple[Role, ...], ...] = (
    *SAME_INPUT,
    ("shared_gate", "shared_up"),
    ("delta_qkv", "delta_gate"),
    ("delta_strength", "delta_decay"),
)
# For a family with no description: sibling layers that some vLLM model joins into one matrix, which has one scheme.
FUSED = (
    ("q_proj", "k_proj", "v_proj", "b_proj", "g_proj", "f_a_proj", "g_a_proj", "output_gate_proj"),
    ("query", "key", "value"),
    ("key_proj", "value_proj"),
    ("wq", "wk", "wv", "weights_proj"),
    ("wq_a", "wkv", "wgate"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("fc1", "fc3"),
)
ROUTER = re.compile(r"\.(gate|shared_expert_gate|router(\.\w+)?)$")
EXPERTS = r".*\.experts\."
# Model types whose output head vLLM builds with no way to quantize it.
FLOAT_HEADS = {
    "bloom",
    "dory",
    "exaone_moe",
    "falcon_h1",
    "mamba2",
    "opt",
    "phimoe",
    "qwen3_next",
    "step3_text",
    "zamba2",
    "zaya",
}
# Modules that read images or sound, and those that hold a multimodal model's language model.
TOWER = re.compile(r"(^|\.)((vision|visual|image|audio)(_\w+)?|\w+_tower)\.")
LANGUAGE_MODEL = ("language_model", "text_model", "llm")
# Model types that transcribe with an `encoder` that vLLM builds from plain torch layers.
FLOAT_ENCODERS = {"cohere_asr"}


def may_serve(skeleton: PreTrainedModel) -> bool:
    """Whether the model is of a kind that vLLM serves: a described family, or any decoder."""
    is_decoder = skeleton.can_generate() and not skeleton.config.is_encoder_decoder
    return is_decoder or architecture_of(language_model_of(skeleton)) is not None


def output_head(skeleton: PreTrainedModel) -> str | None:
    """The name of the layer that gives a generative model's logits."""
    head = skeleton.get_output_embeddings() if skeleton.can_generate() else None
    return next((name for name, module in skeleton.named_modules() if module is head), None)


def towers(skeleton: PreTrainedModel) -> list[str]:
    """The outermost modules of a multimodal model that are no part of its language model: towers and projectors.

    Whether vLLM can quantize one depends on its class, and even on its width: SigLIP's MLP is float unless that is a
    multiple of 64, and Gemma 3's is 4,304. Every class can read them in float.
    """
    modules = dict(skeleton.named_modules())
    if not (skeleton.can_generate() or any(name.endswith("language_model") for name in modules)):
        return []  # such as CLIP, which is nothing but its towers
    text = type(skeleton.config.get_text_config())
    language = [
        f"{name}."
        for name, module in modules.items()
        if name.rpartition(".")[2] in LANGUAGE_MODEL
        or (text is not type(skeleton.config) and type(getattr(module, "config", None)) is text)
    ]
    head = output_head(skeleton)
    found: list[str] = []
    for name in filter(None, modules):
        path = f"{name}."
        if path.startswith(tuple(f"{tower}." for tower in found)):
            continue
        is_apart = language and not any(path.startswith(root) or root.startswith(path) for root in language)
        is_encoder = name.rpartition(".")[2] == "encoder" and skeleton.config.model_type in FLOAT_ENCODERS
        if (is_apart or is_encoder or TOWER.search(path)) and not f"{head}.".startswith(path):
            found.append(name)
    return found


def tower_patterns(skeleton: PreTrainedModel, quantized_names: list[str]) -> list[str]:
    """Entries of `ignore` that cover each whole tower, whose layers vLLM often renames, fuses or nests otherwise."""
    leaves = dict.fromkeys(tower.rpartition(".")[2] for tower in towers(skeleton))
    patterns = (rf"(.*\.)?{re.escape(leaf)}\..*" for leaf in leaves)
    return [f"re:{pattern}" for pattern in patterns if not any(re.match(pattern, name) for name in quantized_names)]


def float_reasons(skeleton: PreTrainedModel, layers: Iterable[str]) -> dict[str, str]:
    """Those of `layers` that vLLM reads only in float, and why."""
    if skeleton.main_input_name == "pixel_values":  # vLLM serves no image classifier or backbone
        return {}
    head, reasons, in_towers = output_head(skeleton), {}, tuple(f"{tower}." for tower in towers(skeleton))
    family = architecture_of(language_model_of(skeleton))
    in_vllm = family.vllm if family else Vllm(quantizes_head=skeleton.config.model_type not in FLOAT_HEADS)
    described = {name for names in _layers_by_role(skeleton, (in_vllm.float_roles,)) for name in names}
    for layer in layers:
        if layer == head:
            if not in_vllm.quantizes_head:
                reasons[layer] = "vLLM reads this architecture's output head only in float"
        elif f"{layer}.".startswith(in_towers):
            reasons[layer] = "vLLM needs vision and audio towers, and their projectors, in float"
        elif not any(part.isdigit() for part in layer.split(".")):
            reasons[layer] = "vLLM needs poolers, task heads and projectors in float"
        elif layer in described or ROUTER.search(layer):
            reasons[layer] = "vLLM needs routers and gates in float"
        elif _is_in_odd_siglip_mlp(skeleton, layer):
            reasons[layer] = "vLLM needs SigLIP's MLP in float unless its widths are multiples of 64"
    return reasons


def _is_in_odd_siglip_mlp(skeleton: PreTrainedModel, layer: str) -> bool:
    mlp = skeleton.get_submodule(layer.rpartition(".")[0])
    return type(mlp).__name__ in ("SiglipMLP", "Siglip2MLP") and any(size % 64 for size in mlp.fc1.weight.shape)


def _layers_by_role(skeleton: PreTrainedModel, sets: tuple[tuple[Role, ...], ...]) -> list[list[str]]:
    """For each block of a described family, and each set of roles, the names of its modules in those roles."""
    if (family := architecture_of(trunk := language_model_of(skeleton))) is None:
        return []
    names = {module: name for name, module in skeleton.named_modules()}
    blocks = trunk.get_submodule(family.blocks)
    return [[names[module] for module in family.modules(block, *roles)] for block in blocks for roles in sets]


def fused_weights(skeleton: PreTrainedModel) -> list[list[str]]:
    """The sets of weights that must share a scheme: fused projections, and all the routed experts of a block."""
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    described = _layers_by_role(skeleton, FUSED_ROLES)
    fused_with = {} if described else {leaf: leaves for leaves in FUSED for leaf in leaves}
    for name, parameter in skeleton.named_parameters():
        layer = name.removesuffix(".weight")
        parent, _, leaf = layer.rpartition(".")
        is_linear = layer != name and isinstance(skeleton.get_submodule(layer), nn.Linear)
        if (experts := re.match(EXPERTS, name)) and (is_linear or parameter.ndim == 3):
            groups[(experts[0],)].append(name)
        elif is_linear and leaf in fused_with:
            groups[(parent, *fused_with[leaf])].append(name)
    return [*([f"{layer}.weight" for layer in layers] for layers in described if layers), *groups.values()]


def experts_pattern(stack: str) -> str:
    """The entry of `targets` or `ignore` for the experts of this weight's block, whatever vLLM calls their parent."""
    block = re.search(r"\w+\.\d+\.", stack)
    return rf"re:(.*\.)?{re.escape(block[0]) if block else ''}(.*\.)?experts\..*"


def lookup_names(skeleton: PreTrainedModel, in_file: dict[str, str]) -> dict[str, list[str]]:
    """For each layer, the entries of `targets` or `ignore` by which both transformers and vLLM find it.

    transformers goes by its module's name. vLLM mostly goes by its name in the file, which `in_file` gives.
    """
    modules = dict(skeleton.named_modules())
    head, generates = output_head(skeleton), skeleton.can_generate()
    tails = defaultdict(list)
    for layer, key in in_file.items():
        tails[_from_block(key)].append(layer)

    names = {}
    for layer, key in in_file.items():
        # vLLM's BERT files its fused query, key and value under `attention.output`.
        own = re.sub(r"\.attention\.self\.(query|key|value)$", r".attention.output.\1", key)
        aliases = [key, own]
        if skeleton.config.model_type == "whisper":  # vLLM nests these in an `mlp`, and renames only their tensors
            aliases.append(re.sub(r"\.(fc[12])$", r".mlp.\1", key))
        if layer == head and hasattr(skeleton.base_model, "language_model"):
            aliases.append("language_model.lm_head")
        if not generates and "experts" not in key and _from_block(key) and len(tails[_from_block(key)]) == 1:
            # Embedding models and classifiers get another root in vLLM: `model.`, or `bert.` for RoBERTa.
            # transformers would take a pattern that mentions experts for the scheme of all of them.
            aliases.append(rf"re:.*\.{re.escape(_from_block(own))}$")
        names[layer] = [layer, *dict.fromkeys(alias for alias in aliases if alias not in modules)]
    return names


def _from_block(name: str) -> str:
    """`layer.3.output.dense` for `bert.encoder.layer.3.output.dense`, and nothing for a layer in no numbered block."""
    return tail[0] if (tail := re.search(r"\w+\.\d+\..*", name)) else ""
