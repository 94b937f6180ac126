"""A reranker's GGUF file: the layers that turn a pooled state into a score, and how a pair of texts is joined."""

from dataclasses import replace

import torch
from gguf import PoolingType
from transformers import PreTrainedTokenizerBase

from hfquant.architectures.base import LlamaCpp
from hfquant.loader.float_weights import FloatWeights
from hfquant.source.client import Client
from hfquant.targets.gguf.file.contents import Contents, FileTensor, constant
from hfquant.targets.gguf.file.header import Header, NotInLlamaCppError
from hfquant.targets.gguf.file.segments import END_OF_QUERY, with_segment_block
from hfquant.targets.gguf.file.tensor_names import Weights
from hfquant.targets.gguf.file.tokenizer import tokenizer_of

GIVES_PROBABILITIES = "qwen3"  # the architecture whose scores go through a softmax over yes and no
QUERY, DOCUMENT = "ferry", "island"  # stand-ins, by which the template around real texts is found


def scorer_tensors(header: Header, float_weights: FloatWeights, client: Client, runtime: LlamaCpp) -> list[FileTensor]:
    """The tensors after pooling, which all stay in float32."""
    weights, model, head = Weights(float_weights), float_weights.model, client.sentence.head if client.sentence else []
    kinds = [type(module).__name__ for module in head]
    if runtime.name == GIVES_PROBABILITIES and kinds == ["LogitScore"]:
        ids = [index for index in (head[0].true_token_id, head[0].false_token_id) if index is not None]
        [table] = weights.tensor("cls.output.weight", weights.under(model.get_output_embeddings(), "weight"))  # type: ignore[operator]
        tensors = [replace(table, shape=(len(ids), table.shape[1]), rows=torch.tensor(ids))]
    elif kinds or not runtime.scorer:
        raise NotInLlamaCppError(
            f"hfquant cannot write a {runtime.name} reranker{f' with the modules {kinds}' if kinds else ''}",
            "It writes BERT, XLM-R, ModernBERT and Qwen 3 as classifiers, and Qwen 3 as a yes-or-no language model.",
        )
    else:
        tensors = [tensor for stem, path in runtime.scorer.items() for tensor in weights.layer(stem, path)]
    if runtime.name == "modern-bert":
        tensors = [tensor for tensor in tensors if not tensor.name.endswith(("cls.bias", "norm.bias"))]
        _add_modernbert_head(header, model.config)
    if runtime.name == GIVES_PROBABILITIES and (yes := tensors[0]).shape[0] == 1:  # a softmax beside 0 is a sigmoid
        no = constant(yes.name, torch.zeros(yes.shape))
        tensors = [FileTensor(yes.name, (2, yes.shape[1]), pieces=(yes, no))]
    header.add_classifier_output_labels(["yes", "no"] if runtime.name == GIVES_PROBABILITIES else ["score"])
    return [replace(tensor, float32=True) for tensor in tensors]


def _add_modernbert_head(header: Header, config: object) -> None:
    if (activation := getattr(config, "classifier_activation", "gelu")) != "gelu":
        raise NotInLlamaCppError(f"its classifier_activation is {activation!r}, and hfquant writes only gelu")
    if getattr(config, "classifier_pooling", "mean") == "cls":
        header.add_uint32(f"{header.arch}.classifier.pooling_type", int(PoolingType.CLS))
        header.caveats.append(
            "It scores the first token's state. Builds of llama.cpp that lack classifier.pooling_type, such as 9222, "
            "take the mean of all states, and give wrong scores."
        )


def as_reranker(layout: Contents, client: Client) -> Contents:
    """Adds what llama-server's /v1/rerank needs: the pooling type, and a template for the pair."""
    header, (template, has_segments) = Header(layout.architecture), _pair_template(client)
    header.add_pooling_type(PoolingType.RANK)
    header.add_chat_template([{"name": "rerank", "template": template}])
    score = "the sigmoid of the source's logit" if layout.architecture == GIVES_PROBABILITIES else "the source's logit"
    caveat = f"llama.cpp's score is {score}, and it refuses a pair that is too long."
    layout = replace(layout, metadata=layout.metadata | header.metadata, caveats=[*layout.caveats, caveat])
    return with_segment_block(layout, tokenizer_of(client).sep_token_id) if has_segments else layout


def _pair_template(client: Client) -> tuple[str, bool]:
    """Returns the text that the source's client puts around a pair, and whether the two differ in token type."""
    tokenizer, sentence = tokenizer_of(client), client.sentence
    if sentence and "message" in sentence.transformer.modality_config:
        [ids] = sentence.features([("{query}", "{document}")], sentence.default_prompt)["input_ids"].tolist()
        return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False)), False
    encoded = tokenizer(QUERY, DOCUMENT)
    has_segments = 1 in encoded.get("token_type_ids", ()) and getattr(client.config, "type_vocab_size", 0) > 1
    before, between, after = _around_pair(tokenizer, encoded.input_ids, encoded.sequence_ids())
    if has_segments and between != tokenizer.sep_token:
        raise NotInLlamaCppError(f"its tokenizer joins a pair with {between!r}, and hfquant handles only BERT's way")
    prompt = sentence.default_prompt if sentence else ""
    return f"{before}{prompt}{{query}}{END_OF_QUERY if has_segments else between}{{document}}{after}", has_segments


def _around_pair(tokenizer: PreTrainedTokenizerBase, ids: list[int], texts: list[int | None]) -> list[str]:
    """Returns the special tokens before a pair, between its texts and after it. `texts` says whose each token is."""
    places, place = ["", "", ""], 0
    for index, text in zip(ids, texts, strict=True):
        if text is None:
            places[place] += str(tokenizer.convert_ids_to_tokens(index))
        else:
            place = text + 1
    return places
