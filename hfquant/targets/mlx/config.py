"""Whether mlx-lm or mlx-vlm would compute what a model computes, and the config.json by which they do.

They ignore the options that they do not know, and have defaults of their own for those that are left out. So a model
that needs more than they have is refused, and every option is written out.
"""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

from hfquant.architectures import architecture_of, language_model_of, mlx_ports, vision_towers
from hfquant.architectures.base import Architecture, MlxLm, MlxVlm
from hfquant.errors import InputError
from hfquant.loader.float_weights import FloatWeights
from hfquant.targets.native.writer import portable

UNMEASURED = "That moves it further from the source than the figures here say."


@dataclass(frozen=True)
class Port:
    """MLX's implementation of one model."""

    family: Architecture
    language: MlxLm
    tower: MlxVlm | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Port":
        """Raises for a model that has none."""
        trunk, kind = language_model_of(model), model.config.model_type
        family, sees = architecture_of(trunk), trunk is not model.base_model
        tower = getattr(vision_towers().get(kind), "mlx", None) if sees else None
        language = mlx_ports().get(family.model_type) if family else None
        if not (family and language and (tower if sees else language.name)):
            known = [name for name, port in mlx_ports().items() if port.name]
            known += [name for name, own in vision_towers().items() if own.mlx]
            raise InputError(
                f"hfquant cannot write {kind!r:.60} models for MLX, nor any that bring their own code. "
                f"It knows {', '.join(sorted(known))}."
            )
        if not model.can_generate() or getattr(trunk.config, "use_bidirectional_attention", None) in (True, "all"):
            raise InputError(f"mlx-lm loads models that write text, and this {type(model).__name__} does not.")
        return cls(family, language, tower)

    @property
    def trunk(self) -> str:
        """The path of the language model without its head."""
        return self.tower.trunk if self.tower else self.language.trunk

    @property
    def head(self) -> str:
        return "language_model.lm_head" if self.trunk.startswith("language_model") else "lm_head"

    @property
    def needs_head(self) -> bool:
        return self.language.head == "required" or bool(self.tower and self.tower.needs_head)

    @property
    def tower_paths(self) -> Mapping[str, str]:
        return self.tower.paths if self.tower else {}


def require_support(weights: FloatWeights, port: Port) -> None:
    if lacking := next(_lacking(weights, port), None):
        raise InputError(f"MLX's {port.family.model_type} {lacking}, so it would not run this model rightly.")


def _lacking(weights: FloatWeights, port: Port) -> Iterator[str]:
    model: PreTrainedModel = weights.model
    config, own = language_model_of(model).config, port.language
    settings = config.to_dict()
    named = ("hidden_activation", "activation_function", "hidden_act")
    if (activation := next(filter(None, map(settings.get, named)), own.activations[0])) not in own.activations:
        yield f"has no {activation!r:.40} activation"
    in_tower = getattr(model.config.vision_config, "hidden_act", None) if port.tower else None
    if port.tower and in_tower and in_tower not in port.tower.activations:
        yield f"has no {in_tower!r:.40} activation in its tower"
    if any(getattr(module, "use_head", False) for module in model.modules()):
        yield "has no place for the tower's pooling head (vision_use_head)"
    for rope in _ropes(config).values():
        if (kind := rope.get("rope_type", "default")) not in own.rope_types:
            yield f"has no {kind!r:.40} RoPE"
        if rope.get("partial_rotary_factor", 1) != 1 and not own.partial_rope:
            yield "has no partial RoPE"
    for option, value in own.fixed_options.items():
        if settings.get(option, value) != value:
            yield f"takes {option} to be {value}"
    derived_head_dim = config.hidden_size // config.num_attention_heads
    if own.derives_head_dim and settings.get("head_dim") not in (None, derived_head_dim):
        yield "takes head_dim to be hidden_size / num_attention_heads"
    if own.head == "never" and not _is_tied(weights):
        yield "has no head apart from its embedding"
    if own.period_option:
        period, kinds = _period(config), config.layer_types
        if any((kind == "full_attention") != (i % period == period - 1) for i, kind in enumerate(kinds)):
            yield "has full attention only in the last of every so many blocks"


def differences(model: PreTrainedModel, port: Port) -> Iterator[str]:
    """Yields a sentence for the card on each way in which mlx-lm departs from the model, whatever its files say."""
    config, family = language_model_of(model).config, port.family
    slides = family.window == "always" or (family.window != "never" and "sliding_attention" in config.layer_types)
    window = getattr(config, "sliding_window", None) if slides and not port.language.has_windows else None
    if window and window < config.max_position_embeddings:
        yield f"mlx-lm has no sliding window for this family, so beyond {window:,} tokens it differs from the source."
    rope = _ropes(config).get("full_attention", {})
    if rope.get("rope_type") == "longrope":
        yield f"mlx-lm takes LongRoPE's factors for long texts at every length. {UNMEASURED}"
    if rope.get("rope_type") == "yarn" and (rope.get("truncate") is False or rope.get("attention_factor")):
        yield f"mlx-lm's YaRN ignores truncate and attention_factor, one of which this model sets. {UNMEASURED}"


def mlx_config(weights: FloatWeights, raw_config: dict[str, Any], port: Port) -> dict[str, Any]:
    """`raw_config` is the source's config.json."""
    model: PreTrainedModel = weights.model
    config, own = language_model_of(model).config, port.language
    whole = portable(raw_config | json.loads(model.config.to_json_string(use_diff=False)))
    text = whole["text_config"] if port.tower else whole
    last_block = config.per_layer_config[config.num_hidden_layers - 1] if config.is_heterogeneous else config
    text |= {theirs: getattr(last_block, option) for theirs, option in own.options.items()}
    text["tie_word_embeddings"] = _is_tied(weights) and not port.needs_head
    if own.period_option:
        text[own.period_option] = _period(config)
    ropes = _ropes(config)
    if own.has_flat_rope and (rope := ropes.get("full_attention")):
        is_plain = rope["rope_type"] == "default" and "mrope_section" not in rope
        scaling = None if is_plain else rope | {"type": rope["rope_type"]}
        text |= {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
        text |= {key: rope[key] for key in ("partial_rotary_factor",) if key in rope}
    if own.has_flat_rope and (local := ropes.get("sliding_attention")):
        text["rope_local_base_freq"] = local["rope_theta"]
    if port.tower:
        text |= {option: getattr(model.config, option) for option in port.tower.text_options}
        tower = whole["vision_config"]
        if rope := _ropes(model.config.vision_config).get("full_attention"):
            tower["rope_theta"] = rope["rope_theta"]
        tower |= {"model_type": whole["model_type"]} if port.tower.shares_model_type else {}
    whole |= {"vocab_size": config.vocab_size, "tie_word_embeddings": text["tie_word_embeddings"]}
    return whole | {"model_type": whole["model_type"] if port.tower else own.name, "dtype": weights.dtype}


def _ropes(config: Any) -> dict[str, dict[str, Any]]:
    """RoPE's parameters by the type of layer. Where all layers share them, they count as full attention's."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return {"full_attention": parameters} if "rope_theta" in parameters else parameters


def _period(config: Any) -> int:
    return [*config.layer_types, "full_attention"].index("full_attention") + 1


def _is_tied(weights: FloatWeights) -> bool:
    model: PreTrainedModel = weights.model
    head = next(f"{path}.weight" for path, module in model.named_modules() if module is model.get_output_embeddings())
    return any(head in names and len(names) > 1 for names in weights.groups)
