"""What the description of a family can say.

A block computes the following, where each name is a role, and a role that the family lacks is skipped:

    x = attention_sum_norm(x + attention_output_norm(attention_output(attend(query_norm(query(h)), key_norm(key(h)),
                                                                             value(h)))))     h = attention_norm(x)
    x = mlp_sum_norm(x + mlp_output_norm(down(activation(gate(h)) * up(h))))                  h = mlp_norm(x)

`qkv` stands for query, key and value as one matrix, with their rows in that order, and `gate_up` for gate and up. So
the roles alone tell what is fused, and what feeds what.

In a mixture, the MLP is the sum of the `experts` that the `router` chooses for h, each times its weight, plus any
shared expert: sigmoid(shared_weight(h)) * shared_down(activation(shared_gate(h)) * shared_up(h)).

In a hybrid, the blocks that have a `convolution` replace attention by one of these:

    mixer_output(c * convolution(b * v))                                           b, c, v = convolution_input(h)
    mixer_output(silu(delta_gate(h)) * delta_norm(delta_rule(activation(convolution(delta_qkv(h))),
                                                             delta_decay(h), delta_strength(h))))
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

Role = Literal[
    "embedding",
    "token_type_embedding",
    "position_embedding",
    "embedding_norm",
    "attention_norm",
    "query",
    "key",
    "value",
    "qkv",
    "query_norm",  # over each head, or over all of them, as the length of its weight says
    "key_norm",
    "attention_output",
    "convolution_input",
    "convolution",
    "delta_qkv",
    "delta_gate",
    "delta_decay",
    "delta_strength",
    "delta_norm",  # which never has the family's `norm_offset`
    "mixer_output",
    "attention_output_norm",
    "attention_sum_norm",
    "mlp_norm",
    "gate",
    "up",
    "gate_up",
    "down",
    "router",
    "experts",
    "shared_gate",
    "shared_up",
    "shared_gate_up",
    "shared_down",
    "shared_weight",
    "mlp_output_norm",
    "mlp_sum_norm",
    "final_norm",
]
Paths = Mapping[Role, str]

SAME_INPUT: tuple[tuple[Role, ...], ...] = (("qkv", "query", "key", "value"), ("gate_up", "gate", "up"))

SILU = ("silu", "swish")
# llama.cpp computes all of these by the tanh formula, which is within 5e-4 of the exact one.
GELU = ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python", "gelu_python_tanh", "gelu_accurate")
USUAL_ROPE = ("default", "dynamic", "linear", "yarn")


@dataclass(frozen=True)
class Multipliers:
    """The names of the config options that scale a family's activations, where it has any."""

    embedding: str | None = None
    attention: str | None = None  # replaces 1 / sqrt(head_dim)
    residual: str | None = None  # scales each branch before it is added to the stream
    logit_divisor: str | None = None


@dataclass(frozen=True)
class LlamaCpp:
    """How llama.cpp runs a family. It ignores what it does not know, so a model that needs more is refused."""

    name: str  # the file's general.architecture
    activations: tuple[str, ...] = SILU
    rope_types: tuple[str, ...] = USUAL_ROPE
    biased: tuple[Role, ...] | Literal["all"] = ()  # the modules whose bias it adds
    head: Literal["optional", "required", "never"] = "optional"  # a tensor of its own; otherwise it uses the embedding
    causal: bool = True
    joins_qkv: bool = False  # its files hold query, key and value as one matrix
    interleaved_rope: bool = False  # it rotates neighbouring channels, where transformers rotates halves
    partial_rope: bool = False  # it can leave some of a head's channels unrotated
    derives_head_dim: bool = False  # it takes hidden_size / num_attention_heads, whatever the file says
    fixed_options: Mapping[str, Any] = field(default_factory=dict)  # config options, each with the value it assumes
    keys: Mapping[str, str] = field(default_factory=dict)  # further metadata, each with the option that it holds
    # Which layers attend globally, while the others slide: the last of every n, the first of every so many as the file
    # says, or those that the file lists. None if it has no window.
    global_layers: int | Literal["first", "listed"] | None = None
    wide_scale_at: int | None = None  # with this many layers, it scales attention by hidden_size / heads
    names: Mapping[Role, str] = field(default_factory=dict)  # where its name for a role is not the usual one
    # Tensors that no role covers, each with its parameter: from the model without its head, and from a block.
    tensors: Mapping[str, str] = field(default_factory=dict)
    block_tensors: Mapping[str, str] = field(default_factory=dict)
    # What follows pooling in a reranker, each with its module. These paths start at the whole model.
    scorer: Mapping[str, str] = field(default_factory=dict)
    # The layers that draft further tokens, which transformers does not build: the path of their blocks in the files,
    # and the tensors that join the first to the model.
    draft_blocks: str | None = None
    draft_tensors: Mapping[str, str] = field(default_factory=dict)
    printed_tokens: tuple[str, ...] = ()  # special tokens that its parser of replies has to see


@dataclass(frozen=True)
class Vllm:
    """What vLLM builds of a family only in float, apart from any tower."""

    float_roles: tuple[Role, ...] = ("router", "shared_weight")
    quantizes_head: bool = True


@dataclass(frozen=True)
class MlxLm:
    """How mlx-lm runs a family. It stands beside the `Architecture`, so that a family derived from that has none."""

    model_type: str
    name: str | None  # the `model_type` that it loads the family by. None if that runs only under a tower
    activations: tuple[str, ...] = SILU
    rope_types: tuple[str, ...] = (*USUAL_ROPE, "llama3", "longrope")
    partial_rope: bool = False
    has_flat_rope: bool = True  # it reads rope_theta and rope_scaling, which transformers no longer writes
    has_windows: bool = False
    derives_head_dim: bool = False
    head: Literal["optional", "required", "never"] = "optional"
    fixed_options: Mapping[str, Any] = field(default_factory=dict)  # config options, each with the value it assumes
    # Its own options, each with the one that gives its value. Where blocks differ, that is the last block's.
    options: Mapping[str, str] = field(default_factory=dict)
    period_option: str | None = None  # its option for n, where the last of every n blocks has full attention
    trunk: str = "model"  # the path of the model without its head
    paths: Mapping[str, str] = field(default_factory=dict)  # within a block, where its path for a module differs
    adds_norm_offset: bool = False  # its files hold the norms' weights plus `norm_offset`


@dataclass(frozen=True)
class MlxVlm:
    """Where mlx-vlm has the parts of a vision-language model. Other modules keep their paths in the headless model."""

    trunk: str = "language_model.model"
    paths: Mapping[str, str] = field(default_factory=dict)
    needs_head: bool = False  # a tensor of its own, even if the model ties it
    activations: tuple[str, ...] = GELU  # the tower's
    text_options: tuple[str, ...] = ()  # of the whole model, which it reads from the language model's config
    shares_model_type: bool = False  # it wants the whole model's `model_type` in the tower's config too


@dataclass(frozen=True)
class VisionTower:
    """The image encoder of some vision-language models, as an mmproj file holds it.

    Each name in the file is given with its module or parameter. Paths start at the model without its head, and those
    of `block` at one of the tower's blocks.
    """

    model_types: tuple[str, ...]  # of the whole model
    projector: str  # the file's clip.projector_type
    outer: Mapping[str, str]
    blocks: str
    block: Mapping[str, str]
    mlx: MlxVlm | None = None


@dataclass(frozen=True)
class Architecture:
    """One family. Paths start at the model without its head, and those of `block` at one of its blocks."""

    model_type: str
    before: Paths  # the modules that precede the blocks
    blocks: str
    block: Paths
    after: Paths = field(default_factory=dict)
    norm_offset: float = 0.0  # a norm multiplies by its weight plus this
    multipliers: Multipliers = Multipliers()
    # Which layers `config.sliding_window` applies to: none, all, or those that `config.layer_types` marks.
    window: Literal["never", "always", "by_layer_type"] = "never"
    gates_attention: bool = False  # each head of `query` is followed by the logits of a gate on that head's result
    activation: str | None = None  # the MLP's, if it is fixed in the code and so has no module
    engine: str | None = "llama"  # the file in engine/families that runs it
    llama_cpp: LlamaCpp | None = None
    llama_cpp_bidirectional: LlamaCpp | None = None  # for a config that sets use_bidirectional_attention
    vllm: Vllm = Vllm()

    def modules(self, block: Any, *roles: Role) -> list[Any]:
        """Returns a block's modules for those of the roles that it has. One model's blocks may differ in that."""
        paths = (self.block[role].split(".") for role in roles if role in self.block)
        found = (reduce(lambda module, name: getattr(module, name, None), path, block) for path in paths)
        return [module for module in found if module is not None]

    def outer(self, base: Any, role: Role) -> Any:
        """Returns the module of that role before or after the blocks. `base` is the model without its head."""
        return base.get_submodule({**self.before, **self.after}[role])

    def parent(self, block: Any, role: Role) -> Any:
        """Returns the module of a block that holds the one of that role, such as the MLP for "gate"."""
        return block.get_submodule(self.block[role].rpartition(".")[0])
