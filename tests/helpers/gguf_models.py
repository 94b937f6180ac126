"""A tiny model of each family that `--to gguf` describes, with a tokenizer built like the real one."""

import io
import json
import re
from copy import deepcopy
from functools import cache

import sentencepiece
import torch
import transformers
from gguf import GGMLQuantizationType
from safetensors.torch import save_file
from tiny_decoders import LLAMA_LIKE
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL_CLASSES

from hfquant.checkpoint.reader import open_tensors, weight_files
from hfquant.loader.float_weights import FloatWeights
from hfquant.loader.skeleton import build_skeleton, read_config
from hfquant.source.client import Client
from hfquant.targets.gguf.file.describe import describe
from hfquant.targets.gguf.file.writer import GgufWriter

PROSE = "The ferry leaves at noon, and it's 1234567 metres to the island. WE'LL see McDonald's boat; they've said so."
CODE = 'def f(x):\n    if x >= 10_000:\n\t\treturn {"a": [1, 2.50]}  # and/or\r\n\n\n  print(f"{x!r}")   ;//\n/ end'
SCRIPTS = "Größe café naïve. Привет, мир! 你好，世界。 Ελληνικά مرحبا ١٢٣ 🙂 €5"
UNSEEN = "Zebra Ж 猫 ѣ 🦜 ½ x²"  # characters that no tokenizer here was trained on
CORPUS = [PROSE, CODE, SCRIPTS, "user assistant hello there"] * 3
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = ["<|im_start|>", "<|im_end|>"]
PAIRS = {"[CLS] $A [SEP]": "[CLS] $A [SEP] $B:1 [SEP]:1", "<s> $A </s>": "<s> $A </s> </s> $B </s>"}

# As the models' own tokenizer.json files spell them.
LLAMA3_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
QWEN2_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O_SPLIT = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_SPLITS = ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"]


def _wrap(backend, template=None, **special):
    if template:
        added = [(token, backend.token_to_id(token)) for token in template.split() if token != "$A"]
        backend.post_processor = processors.TemplateProcessing(template, PAIRS.get(template, "$A $B:1"), added)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def _byte_level(*splits, digits=False, bos=False, nfc=False, ignore_merges=False, invert=False):
    """Trained with no splitting, so that merges reach across every boundary, and a wrong split changes the ids."""
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pairs = [text[start : start + size] for text in CORPUS[:4] for size in (2, 4) for start in range(len(text))]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        pairs, trainers.BpeTrainer(vocab_size=760, initial_alphabet=alphabet, show_progress=False)
    )
    backend.add_special_tokens(["<|begin|>", "<|endoftext|>", *MARKERS])
    backend.add_tokens([AddedToken("<think>", normalized=False)])
    steps = [pre_tokenizers.Split(Regex(split), "removed" if invert else "isolated", invert) for split in splits]
    steps += [pre_tokenizers.Digits(individual_digits=True)] if digits else []
    steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    backend.normalizer = normalizers.NFC() if nfc else None
    special = {"bos_token": "<|begin|>"} if bos else {}
    return _wrap(
        backend, "<|begin|> $A" if bos else None, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE, **special
    )


def _sentencepiece_bpe(style):
    trained = Tokenizer(models.BPE())
    words = [word for text in CORPUS for word in text.replace(" ", "\0▁").split("\0")] + ["▁▁▁▁"] * 9
    trained.train_from_iterator(words, trainers.BpeTrainer(vocab_size=300, show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary, merges = {text: index for index, text in enumerate(texts)}, list(map(tuple, learned["merges"]))
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    backend.add_special_tokens(["<unk>", "<s>", "</s>", "<|endoftext|>"])
    backend.add_special_tokens([AddedToken(text, rstrip=style == "phi3", normalized=False) for text in MARKERS])
    mark = normalizers.Replace(" ", "▁")
    if style == "gemma":
        backend.normalizer, backend.pre_tokenizer = mark, pre_tokenizers.Split(" ", "merged_with_previous")
        backend.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "<think>")])
    elif style == "metaspace":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), mark])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return _wrap(backend, None if style == "phi3" else "<s> $A", chat_template=CHAT_TEMPLATE, **special)


def _wordpiece():
    backend = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    special = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    trainer = trainers.WordPieceTrainer(vocab_size=200, special_tokens=list(special.values()), show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    return _wrap(backend, "[CLS] $A [SEP]", **special)


def sentencepiece_model(**options):
    """The bytes of a tokenizer.model."""
    file = io.BytesIO()
    options = {"hard_vocab_limit": False, "character_coverage": 1.0, "minloglevel": 2, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(CORPUS), model_writer=file, **options)
    return file.getvalue()


def _protobuf_field(message, number):
    """The first field of this number, in a message whose earlier fields are all strings or messages."""
    stream = io.BytesIO(message)
    while True:
        tag, size, shift = stream.read(1)[0], 0, 0
        while True:
            byte = stream.read(1)[0]
            size, shift = size | (byte & 127) << shift, shift + 7
            if byte < 128:
                break
        value = stream.read(size)
        if tag >> 3 == number:
            return value


def _unigram():
    proto = sentencepiece_model(vocab_size=200, bos_id=0, pad_id=1, eos_id=2, unk_id=3)
    trained = sentencepiece.SentencePieceProcessor(model_proto=proto)
    backend = Tokenizer(
        models.Unigram([(trained.id_to_piece(i), trained.get_score(i)) for i in range(len(trained))], 3)
    )
    backend.normalizer = normalizers.Precompiled(_protobuf_field(_protobuf_field(proto, 3), 2))  # NFKC's table
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    special = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    backend.add_special_tokens(list(special.values()))
    return _wrap(backend, "<s> $A </s>", **special)


TOKENIZERS = {
    "gpt-2": _byte_level,
    "smollm": lambda: _byte_level(digits=True),
    "llama-bpe": lambda: _byte_level(LLAMA3_SPLIT, bos=True, ignore_merges=True),
    "dbrx": lambda: _byte_level(LLAMA3_SPLIT, invert=True),
    "qwen2": lambda: _byte_level(QWEN2_SPLIT, nfc=True),
    "qwen35": lambda: _byte_level(QWEN35_SPLIT, nfc=True),
    "tekken": lambda: _byte_level(TEKKEN_SPLIT, bos=True, ignore_merges=True),
    "gpt-4o": lambda: _byte_level(GPT4O_SPLIT, invert=True),
    "deepseek-coder": lambda: _byte_level(*DEEPSEEK_SPLITS, digits=True, bos=True),
    "llama2": lambda: _sentencepiece_bpe("llama2"),
    "metaspace": lambda: _sentencepiece_bpe("metaspace"),
    "gemma": lambda: _sentencepiece_bpe("gemma"),
    "phi3": lambda: _sentencepiece_bpe("phi3"),
    "wordpiece": _wordpiece,
    "unigram": _unigram,
}
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = SIZES | {"num_key_value_heads": 2, "max_position_embeddings": 512, "rms_norm_eps": 1e-3}
GEMMA = DECODER | {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
ENCODER = SIZES | {"max_position_embeddings": 512, "layer_norm_eps": 1e-3}
FAMILIES = {  # the class, the tokenizer and the config
    "llama": ("LlamaForCausalLM", "llama-bpe", DECODER),
    "mistral": ("MistralForCausalLM", "llama2", DECODER | {"head_dim": 32, "sliding_window": None}),
    "qwen2": ("Qwen2ForCausalLM", "qwen2", DECODER | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", "qwen2", DECODER | {"head_dim": 32}),
    "gemma2": ("Gemma2ForCausalLM", "gemma", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("Gemma3ForCausalLM", "gemma", GEMMA | {"num_hidden_layers": 6}),
    "phi3": ("Phi3ForCausalLM", "phi3", DECODER),
    **{family: (CAUSAL_CLASSES[family], "llama-bpe", DECODER | options) for family, options in LLAMA_LIKE.items()},
    "gpt2": ("GPT2LMHeadModel", "gpt-2", {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "bert": ("BertModel", "wordpiece", ENCODER),
    "xlm-roberta": ("XLMRobertaModel", "unigram", ENCODER | {"type_vocab_size": 1}),
}
ROUTED = DECODER | {"num_experts_per_tok": 2}
EVERY_EXPERT = {"num_experts_per_tok": 4}  # or else F16's rounding can turn a near tie between two
QWEN_EXPERTS = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 32}
SHARED_EXPERT = {"shared_expert_intermediate_size": 96}
DELTA_NET = DECODER | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
}
SLIDING = ["sliding_attention", "full_attention"]
GEMMA4 = DECODER | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "layer_types": SLIDING}
MINISTRAL_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
MINISTRAL_ROPE |= {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
WIRED_DIFFERENTLY = {  # families that are more than a Llama or a BERT with other options
    "mixtral": ("MixtralForCausalLM", "llama2", ROUTED | {"num_local_experts": 3}),
    "granitemoe": ("GraniteMoeForCausalLM", "smollm", ROUTED | LLAMA_LIKE["granite"] | {"num_local_experts": 5}),
    "granitemoeshared": ("GraniteMoeSharedForCausalLM", "smollm", ROUTED | {"shared_intermediate_size": 32}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", "qwen2", DECODER | QWEN_EXPERTS | SHARED_EXPERT),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "qwen2", DECODER | QWEN_EXPERTS | {"norm_topk_prob": True, "head_dim": 32}),
    "qwen3_5": ("Qwen3_5ForCausalLM", "qwen35", DELTA_NET),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", "qwen35", DELTA_NET | QWEN_EXPERTS | SHARED_EXPERT),
    "gpt_oss": (
        "GptOssForCausalLM",
        "gpt-4o",
        ROUTED
        | {"num_local_experts": 4, "head_dim": 32, "sliding_window": 8, "rope_parameters": {"rope_type": "default"}},
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        "llama-bpe",
        DECODER | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
    ),
    "ministral3": ("Ministral3ForCausalLM", "tekken", DECODER | {"head_dim": 32, "rope_parameters": MINISTRAL_ROPE}),
    "gemma4": (
        "Gemma4ForCausalLM",
        "gemma",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": 2 * SLIDING, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32, "final_logit_softcapping": 3.0},
    ),
    "gemma4_moe": (
        "Gemma4ForCausalLM",
        "gemma",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    ),
    "embeddinggemma": (
        "Gemma3TextModel",
        "gemma",
        GEMMA | {"num_hidden_layers": 6, "use_bidirectional_attention": True},
    ),
    "modernbert": (
        "ModernBertModel",
        "gpt-2",
        SIZES | {"num_hidden_layers": 4, "local_attention": 8, "max_position_embeddings": 512},
    ),
    "nomic_bert": ("NomicBertModel", "wordpiece", ENCODER),
}
ALL_FAMILIES = FAMILIES | WIRED_DIFFERENTLY
ENCODERS = ("bert", "xlm-roberta", "embeddinggemma", "modernbert", "nomic_bert")


@cache
def tokenizer(style):
    """Shared, so a test that changes one takes a deep copy."""
    return TOKENIZERS[style]()


def build(family, style=None, kind=None, **options):
    """Every weight is random and exact in F16, and every layer changes its input by about that input's own size.

    The embedding has a few more rows than the tokenizer has tokens, as real ones do.
    """
    model_class = getattr(transformers, kind or ALL_FAMILIES[family][0])
    config = model_class.config_class(**settings_of(family, style) | options)
    config._attn_implementation = "eager"  # the others skip Gemma 2's soft cap
    return randomized(model_class(config))


def settings_of(family, style=None):
    _, default_style, settings = ALL_FAMILIES[family]
    words = tokenizer(style or default_style)
    ids = {f"{role}_token_id": getattr(words, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    sizes = ("vocab_size", *(["vocab_size_per_layer_input"] if family.startswith("gemma4") else []))
    return deepcopy(settings) | ids | dict.fromkeys(sizes, len(words) + 5)


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    scalars = ((name, buffer) for name, buffer in model.named_buffers() if name.endswith("layer_scalar"))
    for name, parameter in (*model.named_parameters(), *scalars):
        noise, module = torch.randn(parameter.shape, generator=generator), model.get_submodule(name.rpartition(".")[0])
        if parameter.ndim > 1:
            is_transposed = ".c_" in name or getattr(module, "is_transposed", False)
            values = (
                noise
                * (
                    parameter.shape[-2]
                    if is_transposed
                    else parameter[0].numel()
                    if parameter.ndim > 3
                    else parameter.shape[-1]
                )
                ** -0.5
            )
        else:
            adds_one = re.fullmatch(r"(Gemma[23]?|Qwen3_5(Moe)?)RMSNorm", type(module).__name__)
            values = 0.2 * noise + (name.endswith(("weight", "scale", "scalar")) and not adds_one)
        parameter.data = values.half().float()
    return model.eval()


def save(folder, family, style=None, kind=None, pooling=None, **options):
    """Saves a model with its tokenizer, and returns the model. With `pooling`, it is a sentence-transformers repo."""
    model = build(family, style, kind, **options)
    model.save_pretrained(folder)
    words = deepcopy(tokenizer(style or ALL_FAMILIES[family][1]))
    words.pad_token = words.pad_token or (words.eos_token if pooling else None)  # sentence-transformers always pads
    words.save_pretrained(folder)
    if pooling:
        add_sentence_modules(folder, {"Pooling": {"pooling_mode": pooling}})
    return model


def add_sentence_modules(folder, configs):
    modules = [{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate(configs.items(), 1):
        modules.append({"name": str(index), "path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (place := folder / f"{index}_{kind}").mkdir(exist_ok=True)
        sizes = {"Pooling": {"word_embedding_dimension": 64}, "Dense": {"in_features": 64, "out_features": 8}}
        (place / "config.json").write_text(json.dumps(sizes.get(kind, {}) | config))
        if kind == "Dense":
            save_file({"linear.weight": torch.ones(8, 64), "linear.bias": torch.ones(8)}, place / "model.safetensors")
    (folder / "modules.json").write_text(json.dumps(modules))


def float_weights(folder):
    return FloatWeights.on_disk(build_skeleton(read_config(folder, False), False), open_tensors(weight_files(folder)))


def write_float(path, layout, weights, kind="F16"):
    """The layout's file with no quantization."""
    dtypes = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    kinds = {tensor.name: "F32" if tensor.float32 else kind for tensor in layout.tensors}
    slots = {tensor.name: (tensor.shape, GGMLQuantizationType[kinds[tensor.name]]) for tensor in layout.tensors}
    writer = GgufWriter(path, layout.metadata, slots)
    for tensor in layout.tensors:
        writer.write(tensor.name, tensor.read(weights.tensors).to(dtypes[kinds[tensor.name]]))
    writer.finish()
    return path


def float_gguf(folder, name="tiny", kind="F16"):
    weights = float_weights(folder)
    return write_float(folder / f"model-{kind}.gguf", describe(weights, Client(folder), name), weights, kind)
