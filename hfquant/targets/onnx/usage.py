"""The card's snippets, in Python and in JavaScript. Neither needs hfquant or torch."""

import json
import re
from typing import NamedTuple

from hfquant.report.card import HERE
from hfquant.targets.onnx import GRAPH
from hfquant.tasks import Task
from hfquant.tasks.inputs.modalities import Text
from hfquant.tasks.labelling.answering import CONTEXT, QUESTION, QuestionAnswering, span_statements
from hfquant.tasks.labelling.classification import HYPOTHESES, PREMISE, Classification
from hfquant.tasks.labelling.tagging import SENTENCES, Tagging
from hfquant.tasks.retrieval.reranking import Reranking

TEXTS = ["The ferry leaves at noon.", "The boat sails at twelve."]
PASSAGES = ["The ferry leaves at noon.", "Bicycles travel free on the ferry.", "Bread rises in the warm."]
HEADS = r"For(SequenceClassification|TokenClassification|QuestionAnswering|ImageClassification)$"


class Use(NamedTuple):
    """The parts of a snippet that differ by task."""

    given: list[str]  # statements that name the inputs
    texts: str  # the tokenizer's arguments
    result: list[str]  # statements that print what the outputs mean


def install_line(task: Task) -> str:
    return f"pip install onnxruntime transformers{'' if isinstance(task.inputs, Text) else ' pillow'}"


def python_snippet(task: Task, output: str, trust_remote_code: bool) -> str:
    trust = ", trust_remote_code=True" if trust_remote_code else ""
    use, has_labels = _python_use(task, output), isinstance(task, Tagging) or _has_classes(task)
    outputs = ["start_logits", "end_logits"] if isinstance(task, QuestionAnswering) else [output]
    config = "AutoConfig, " if has_labels else ""
    if isinstance(task.inputs, Text):
        imports = [f"from transformers import {config}AutoTokenizer"]
        feed = [
            f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})",
            *use.given,
            f"inputs = tokenizer({use.texts},",
            '                   padding=True, truncation=True, return_tensors="np")',
        ]
    else:
        imports = ["from PIL import Image", f"from transformers import {config}AutoImageProcessor"]
        feed = [
            'image = Image.new("RGB", (640, 480), "teal")  # or Image.open("photo.jpg").convert("RGB")',
            f'inputs = AutoImageProcessor.from_pretrained(folder{trust})([image], return_tensors="np")',
        ]
    lines = ["import os", "", "import onnxruntime", "from huggingface_hub import snapshot_download", *imports, ""]
    lines += [
        f'model_id = "{HERE}"',
        'folder = model_id if os.path.isdir(model_id) else snapshot_download(model_id, ignore_patterns="*_quantized.onnx")',  # noqa: E501
        f'session = onnxruntime.InferenceSession(f"{{folder}}/{GRAPH}")',
        *([f"labels = AutoConfig.from_pretrained(folder{trust}).id2label"] if has_labels else []),
        *feed,
        "feed = {i.name: inputs[i.name] for i in session.get_inputs()}",
        f"[{', '.join(outputs)}] = session.run({json.dumps(outputs)}, feed)",
        *use.result,
    ]
    return "\n".join(lines)


def _python_use(task: Task, output: str) -> Use:
    if isinstance(task, QuestionAnswering) and task.maps_spans:
        pair, part = ("context, question", 0) if task.is_context_first else ("question, context", 1)
        result = ["starts, ends = start_logits[0], end_logits[0]", *span_statements(part)]
        return Use([f'question = "{QUESTION}"', f'context = "{CONTEXT}"'], pair, result)
    if isinstance(task, Tagging) and task.inputs.processor.is_fast:
        result = [
            "tags = logits[0].argmax(-1).tolist()",
            "for word in sorted(set(inputs.word_ids()) - {None}):  # each takes the tag of its first token",
            "    print(text[slice(*inputs.word_to_chars(word))], labels[tags[inputs.word_to_tokens(word).start]])",
        ]
        return Use([f'text = "{SENTENCES[0]}"'], "text", result)
    if isinstance(task, Reranking) and task.reads_pairs:
        result = [
            "for score, passage in sorted(zip(logits[:, 0], passages), reverse=True):",
            '    print(f"{score:6.2f}  {passage}")',
        ]
        given = [f'query = "{QUESTION}"', f"passages = {json.dumps(PASSAGES)}"]
        return Use(given, "[query] * len(passages), passages", result)
    texts = ", ".join(map(json.dumps, _texts(task)))
    if isinstance(task, Classification) and _has_classes(task):
        chosen = (
            "[labels[i] for i, logit in enumerate(row) if logit > 0]" if task.is_multi_label else "labels[row.argmax()]"
        )
        return Use([], texts, [f"print([{chosen} for row in logits])"])
    return Use([], texts, ["print(logits[:, 0])" if isinstance(task, Reranking) else f"print({output}.shape)"])


def javascript_snippet(task: Task, output: str, architecture: str) -> str:
    if isinstance(task, Tagging):
        call = f'pipe("{SENTENCES[0]}", {{ aggregation_strategy: "simple" }})'
        return _javascript_pipeline("token-classification", call)
    if isinstance(task, QuestionAnswering):
        return _javascript_pipeline("question-answering", f'pipe("{QUESTION}", "{CONTEXT}")')
    head = re.search(HEADS, architecture) if output.endswith("logits") else None
    loader, use = f"AutoModel{head[0] if head else ''}", _javascript_use(task, output)
    if isinstance(task.inputs, Text):
        imports = f"{loader}, AutoTokenizer"
        feed = [
            "const tokenizer = await AutoTokenizer.from_pretrained(modelId);",
            *use.given,
            f"const inputs = tokenizer({use.texts}padding: true, truncation: true }});",
        ]
    else:
        imports = f"AutoImageProcessor, {loader}, RawImage"
        feed = [
            "const processor = await AutoImageProcessor.from_pretrained(modelId);",
            'const inputs = await processor(await RawImage.read("photo.jpg"));',
        ]
    load = f'const model = await {loader}.from_pretrained(modelId, {{ dtype: "q8" }});'
    return _javascript(imports, [load, *feed, f"const {{ {output} }} = await model(inputs);", *use.result])


def _javascript_use(task: Task, output: str) -> Use:
    """Its `texts` end inside the tokenizer's options, where a pair's second text goes."""
    if isinstance(task, Reranking) and task.reads_pairs:
        result = [
            "const scored = passages.map((passage, i) => ({ score: logits.data[i], passage }));",
            "console.log(scored.sort((a, b) => b.score - a.score));",
        ]
        given = [f'const query = "{QUESTION}";', f"const passages = {json.dumps(PASSAGES)};"]
        return Use(given, "passages.map(() => query), { text_pair: passages, ", result)
    first, *second = map(json.dumps, _texts(task))
    texts = f"{first}, {{ " + "".join(f"text_pair: {pair}, " for pair in second)
    if isinstance(task, Classification) and _has_classes(task):
        chosen = "labels[row.indexOf(Math.max(...row))]"
        chosen = "row.flatMap((logit, i) => (logit > 0 ? [labels[i]] : []))" if task.is_multi_label else chosen
        result = ["const labels = model.config.id2label;", f"console.log(logits.tolist().map((row) => {chosen}));"]
        return Use([], texts, result)
    return Use([], texts, [f"console.log({'logits.tolist()' if isinstance(task, Reranking) else f'{output}.dims'});"])


def _javascript_pipeline(name: str, call: str) -> str:
    load = f'const pipe = await pipeline("{name}", modelId, {{ dtype: "q8" }});'
    return _javascript("pipeline", [load, f"console.log(await {call});"])


def _javascript(imports: str, statements: list[str]) -> str:
    opening = [f'import {{ {imports} }} from "@huggingface/transformers";', "", f'const modelId = "{HERE}/";']
    return "\n".join([*opening, *statements])


def _has_classes(task: Task) -> bool:
    return isinstance(task, Classification) and task.labels_whole_input and task.config.num_labels > 1


def _texts(task: Task) -> list[list[str]]:
    """The first texts, and the second ones if the model takes pairs."""
    return [[PREMISE] * 2, list(HYPOTHESES[:2])] if isinstance(task, Classification) and task.reads_pairs else [TEXTS]
