"""What every encoder shares: bidirectional attention, the pooler or a head, and the outputs."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from torch import Tensor
from transformers import modeling_outputs as outputs
from transformers.utils import ModelOutput

from hfquant.engine.activations import activation_of
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.graph import Graph
from hfquant.engine.nodes import Value
from hfquant.engine.program import Program, Sizes
from hfquant.engine.runner import Runner

HEAD_OUTPUTS = {  # by the end of the model's class name
    "ForSequenceClassification": outputs.SequenceClassifierOutput,
    "ForTokenClassification": outputs.TokenClassifierOutput,
    "ForQuestionAnswering": outputs.QuestionAnsweringModelOutput,
    "ForMaskedLM": outputs.MaskedLMOutput,
    "ForImageClassification": outputs.ImageClassifierOutput,
}


class EncoderGraph(Graph):
    """A graph whose inputs include an attention mask, and `first`: the sizes of one token from each sequence."""

    def __init__(self, is_eager: bool) -> None:
        super().__init__()
        self.is_eager = is_eager
        self.mask, self.first = self.input("attention_mask"), self.input("first")

    def self_attention(
        self, queries: Value, keys: Value, values: Value, head_dim: int, scale: float, **options: Any
    ) -> Value:
        kv = self.store_kv(keys, values, self.mask, head_dim)
        return self.attention(queries, kv, scale, eager=self.is_eager, **options)

    def first_token(self, x: Value) -> Value:
        return self.take_tokens(x, self.first)

    def pooled(self, pooler: Any, x: Value) -> Value:
        return self.linear(self.first_token(x), pooler.dense, activation=activation_of(pooler.activation))


Head = Callable[[EncoderGraph, Any, Value], Value]  # from the model and its last hidden state to its logits


class Encoder(Runner):
    """Runs an encoder's base model, or one with a head. A family defines `body`, and a `__call__` that uses `run`."""

    output_class: type[ModelOutput] = outputs.BaseModelOutput  # of the base model

    def __init__(self, model: Any, head: Head | None = None, output_class: type[ModelOutput] | None = None) -> None:
        super().__init__(model)
        for option in ("is_decoder", "is_causal", "chunk_size_feed_forward"):
            if getattr(self.config, option, None):
                raise UnsupportedError(f"config.{option} is set")
        self.base, self.output_class = model.base_model, output_class or self.output_class
        self.no_fields = dict.fromkeys(field.name for field in fields(self.output_class))

        x = self.body(graph := EncoderGraph(self.is_eager))
        results = {"logits": head(graph, model, x)} if head else {"last_hidden_state": x}
        if not head and (pooler := getattr(self.base, "pooler", None)) is not None:
            results["pooler_output"] = graph.pooled(pooler, x)
        self.finds_spans = "start_logits" in self.no_fields
        if self.finds_spans and results["logits"].width != 2:
            raise UnsupportedError("its head does not give a start and an end")
        self.per_sequence = [name for name, value in results.items() if value.extent == graph.first.extent]
        self.program = Program(graph, results)

    @abstractmethod
    def body(self, graph: EncoderGraph) -> Value:
        """Adds the ops from the inputs on, records the hidden states, and returns the last."""

    def run(self, batch: int, output_hidden_states: Any, **inputs: Tensor | Sizes) -> ModelOutput:
        results = self.program.recording(self.wanted_states(output_hidden_states), first=Sizes(batch, 1), **inputs)
        for name in self.per_sequence:
            results[name].squeeze_(1)
        if self.finds_spans:
            start, end = results.pop("logits").unbind(2)
            results = {"start_logits": start.contiguous(), "end_logits": end.contiguous()} | results
        return self._output(results)

    def _output(self, results: dict[str, Any]) -> ModelOutput:
        """Builds `output_class(**results)` without its slow constructor, which sets every field twice."""
        output = OrderedDict.__new__(self.output_class)
        vars(output).update(self.no_fields, **results)
        for name, result in results.items():
            OrderedDict.__setitem__(output, name, result)
        return output


def runners(prefix: str, family: type[Encoder], **heads: Head) -> dict[str, Callable[[Any], Runner]]:
    """Returns the runners, by class name, of `prefix` + "Model" and of `prefix` + the name of each head."""
    with_heads = {
        prefix + name: partial(family, head=head, output_class=HEAD_OUTPUTS[name]) for name, head in heads.items()
    }
    return {f"{prefix}Model": family, **with_heads}
