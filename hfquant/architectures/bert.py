"""BERT and the RoBERTas, which are encoders with a layer norm after each residual sum."""

from dataclasses import replace

from hfquant.architectures.base import GELU, Architecture, LlamaCpp

IN_LLAMA_CPP = LlamaCpp(
    "bert",
    GELU,
    rope_types=(),
    biased="all",
    head="never",
    causal=False,
    fixed_options={"is_decoder": False, "position_embedding_type": "absolute"},
    scorer={"cls": "bert.pooler.dense", "cls.output": "classifier"},
)
BERT = Architecture(
    "bert",
    before={
        "embedding": "embeddings.word_embeddings",
        "token_type_embedding": "embeddings.token_type_embeddings",
        "position_embedding": "embeddings.position_embeddings",
        "embedding_norm": "embeddings.LayerNorm",
    },
    blocks="encoder.layer",
    block={
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "attention_output": "attention.output.dense",
        "attention_sum_norm": "attention.output.LayerNorm",
        "up": "intermediate.dense",
        "down": "output.dense",
        "mlp_sum_norm": "output.LayerNorm",
    },
    engine="bert",
    llama_cpp=IN_LLAMA_CPP,
)
ROBERTA = replace(BERT, model_type="roberta", llama_cpp=None)
XLM_ROBERTA = replace(
    BERT,
    model_type="xlm-roberta",
    llama_cpp=replace(IN_LLAMA_CPP, scorer={"cls": "classifier.dense", "cls.output": "classifier.out_proj"}),
)
