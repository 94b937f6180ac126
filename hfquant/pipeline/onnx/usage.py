"""The card's snippets, in Python and in JavaScript. Neither needs hfquant or torch."""

import json
import re

from hfquant.report.card import HERE
from hfquant.report.results import ONNX_FILE
from hfquant.tasks import Task
from hfquant.tasks.answering import QuestionAnswering
from hfquant.tasks.inputs import Text

TEXTS = ["The ferry leaves at noon.", "The boat sails at twelve."]
QUESTIONS = ["When does the ferry leave?", "When does the boat sail?"]
HEADS = r"For(SequenceClassification|TokenClassification|QuestionAnswering|ImageClassification)$"


def install_line(task: Task) -> str:
    return f"pip install onnxruntime transformers{'' if isinstance(task.inputs, Text) else ' pillow'}"


def python_snippet(task: Task, output: str, trust_remote_code: bool) -> str:
    trust = ", trust_remote_code=True" if trust_remote_code else ""
    if isinstance(inputs := task.inputs, Text):
        texts = ", ".join(map(json.dumps, [QUESTIONS, TEXTS] if _reads_pairs(task) else [TEXTS]))
        imports = ["from transformers import AutoTokenizer"]
        feed = [
            f"tokenizer = AutoTokenizer.from_pretrained(folder{trust})",
            f"inputs = tokenizer({texts},",
            f'                   padding=True, truncation=True, max_length={inputs.limit}, return_tensors="np")',
        ]
    else:
        imports = ["from PIL import Image", "from transformers import AutoImageProcessor"]
        feed = [
            'image = Image.new("RGB", (640, 480), "teal")  # or Image.open("photo.jpg").convert("RGB")',
            f'inputs = AutoImageProcessor.from_pretrained(folder{trust})([image], return_tensors="np")',
        ]
    lines = ["import os", "", "import onnxruntime", "from huggingface_hub import snapshot_download", *imports, ""]
    lines += [
        f'model_id = "{HERE}"',
        'folder = model_id if os.path.isdir(model_id) else snapshot_download(model_id, ignore_patterns="*_quantized.onnx")',  # noqa: E501
        f'session = onnxruntime.InferenceSession(f"{{folder}}/{ONNX_FILE}")',
        *feed,
        f'[{output}] = session.run(["{output}"], {{i.name: inputs[i.name] for i in session.get_inputs()}})',
        f"print({output}.shape)",
    ]
    return "\n".join(lines)


def javascript_snippet(task: Task, output: str, architecture: str) -> str:
    head = re.search(HEADS, architecture) if output.endswith("logits") else None
    loader = f"AutoModel{head[0] if head else ''}"
    if isinstance(task.inputs, Text):
        first, second = (QUESTIONS, f"text_pair: {json.dumps(TEXTS)}, ") if _reads_pairs(task) else (TEXTS, "")
        imports = f"{loader}, AutoTokenizer"
        feed = [
            "const tokenizer = await AutoTokenizer.from_pretrained(modelId);",
            f"const inputs = tokenizer({json.dumps(first)}, {{ {second}padding: true, truncation: true }});",
        ]
    else:
        imports = f"AutoImageProcessor, {loader}, RawImage"
        feed = [
            "const processor = await AutoImageProcessor.from_pretrained(modelId);",
            'const inputs = await processor(await RawImage.read("photo.jpg"));',
        ]
    lines = [f'import {{ {imports} }} from "@huggingface/transformers";', "", f'const modelId = "{HERE}/";']
    lines += [f'const model = await {loader}.from_pretrained(modelId, {{ dtype: "q8" }});', *feed]
    return "\n".join([*lines, f"const {{ {output} }} = await model(inputs);", f"console.log({output}.dims);"])


def _reads_pairs(task: Task) -> bool:
    is_reranker = getattr(task, "labels_whole_input", False) and task.config.num_labels == 1
    return is_reranker or isinstance(task, QuestionAnswering)
