"""Gemma 1, Gemma 2, and the text models of Gemma 3, among them EmbeddingGemma."""

from typing import Any

from torch import Tensor

from hfquant.engine import masks
from hfquant.engine.errors import UnsupportedError
from hfquant.engine.families.decoder import DecoderGraph
from hfquant.engine.families.llama import Llama
from hfquant.engine.nodes import Value


class Gemma(Llama):
    """Runs Gemma: Llama with a scaled embedding, and an option for bidirectional attention."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.embed_scale = self.base.embed_tokens.embed_scale
        self.embedding_gain = self.embed_scale.item()

    def attends_causally(self, is_causal: bool | None) -> bool:
        if self.config.use_bidirectional_attention and is_causal is None and not self.is_eager:
            # Its masks stay causal, and sdpa looks both ways only in the calls that need no mask.
            raise UnsupportedError("use_bidirectional_attention is set without is_causal=False. Pass that too")
        return super().attends_causally(is_causal)

    def extra_inputs(self, position_ids: Tensor) -> dict[str, Tensor]:
        if self.embed_scale.item() != self.embedding_gain:  # the op holds a copy of this buffer
            raise UnsupportedError("the scale of its embeddings was edited")
        return super().extra_inputs(position_ids)

    def embed(self, graph: DecoderGraph) -> Value:
        return graph.embed(self.base.embed_tokens, self.embedding_gain)


class Gemma2(Gemma):
    """Runs Gemma 2, which adds soft caps on the attention scores and on the logits."""

    def softcap(self, attention: Any) -> float:
        if attention.attn_logit_softcapping is not None and not self.is_eager:
            raise UnsupportedError(
                "sdpa leaves out its soft cap on the scores. Load it with attn_implementation='eager'"
            )
        return attention.attn_logit_softcapping or 0.0

    def logits(self, graph: DecoderGraph, x: Value) -> Value:
        logits = super().logits(graph, x)
        if (cap := self.config.final_logit_softcapping) is None:
            return logits
        return graph.elementwise(graph.elementwise(logits, gain=1 / cap, activation="tanh"), gain=cap)


class Gemma3(Gemma2):
    def attends_causally(self, is_causal: bool | None) -> bool:
        if self.config.use_bidirectional_attention and is_causal:
            raise UnsupportedError("use_bidirectional_attention and is_causal are both set")
        return not self.config.use_bidirectional_attention and is_causal is not False

    def softcap(self, attention: Any) -> float:
        return 0.0  # the config has a soft cap, which the model never applies

    def padding_of(self, by_layer_type: dict[str, Any], batch: int, past: int, length: int) -> Tensor:
        return masks.padding_of(by_layer_type, self.config.sliding_window, batch, past, length)


RUNNERS = {
    **dict.fromkeys(("GemmaModel", "GemmaForCausalLM", "GemmaForSequenceClassification"), Gemma),
    **dict.fromkeys(("Gemma2Model", "Gemma2ForCausalLM", "Gemma2ForSequenceClassification"), Gemma2),
    **dict.fromkeys(("Gemma3TextModel", "Gemma3ForCausalLM", "Gemma3TextForSequenceClassification"), Gemma3),
}
