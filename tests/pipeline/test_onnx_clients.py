"""The real clients read a converted all-MiniLM-L6-v2 from its folder, as it is. `-s` shows their cosines."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from onnx_clients import printed, python_with, transformers_js

import hfquant

pytestmark = pytest.mark.slow

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# The source cuts a text at 256 tokens. This one changes its subject after that, and passes the model's 512 positions.
OVERLONG = (
    "The harbour pilot boards each ship at the outer buoy, and steers it between the sandbanks to its berth. " * 13
    + "Knead the dough, let it rise overnight, and bake the bread in a hot oven. " * 20
)
TEXTS = [
    "The ferry leaves at noon.",
    "Hi",
    "A vaccine trains the immune system without causing the disease. " * 15,
    OVERLONG,
]
REQUIREMENTS = {
    # sentence-transformers runs ONNX through optimum-onnx, which needs transformers 4.
    "sentence-transformers": [
        "sentence-transformers[onnx]<6",
        "optimum-onnx>=0.1",
        "transformers~=4.57",
        "huggingface-hub<1",
        f"torch=={torch.__version__.partition('+')[0]}",
    ],
    "fastembed": ["fastembed"],
}
SCRIPTS = {
    "sentence-transformers": """
from sentence_transformers import SentenceTransformer
vectors = SentenceTransformer(folder, backend="onnx", model_kwargs={"export": False}).encode(texts).tolist()
""",
    "fastembed": """
from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType
TextEmbedding.add_custom_model("me/MiniLM", PoolingType.MEAN, True, ModelSource(hf="me/MiniLM"), dim=384)
vectors = [vector.tolist() for vector in TextEmbedding("me/MiniLM", specific_model_path=folder).embed(texts)]
""",
}


@pytest.fixture(scope="module")
def repo(tmp_path_factory):
    return hfquant.convert(MODEL, output=tmp_path_factory.mktemp("repo"), to="onnx", benchmark=False).folder


@pytest.fixture(scope="module")
def assert_faithful():
    from sentence_transformers import SentenceTransformer

    source = SentenceTransformer(MODEL, device="cpu")
    expected = source.encode(TEXTS, convert_to_tensor=True)
    for wrong_limit in (128, 512):  # the limits in the source's tokenizer files, which a client must not follow
        source.max_seq_length = wrong_limit
        assert torch.cosine_similarity(source.encode(TEXTS, convert_to_tensor=True), expected).min() < 0.998

    def check(vectors):
        cosines = torch.cosine_similarity(torch.tensor(vectors), expected)
        print("Cosines with the source:", *(f"{cosine:.5f}" for cosine in cosines))
        assert cosines.min() > 0.998
        assert torch.allclose(torch.tensor(vectors).norm(dim=1), torch.ones(len(TEXTS)), atol=1e-4)

    return check


@pytest.fixture(scope="module")
def node_folder(tmp_path_factory):
    folder = transformers_js(tmp_path_factory)
    shutil.copyfile(Path(__file__).parents[1] / "helpers" / "transformers_js_client.mjs", folder / "client.mjs")
    return folder


def last_line(*command, folder=None):
    return printed(*command, folder=folder).splitlines()[-1]


def test_onnxruntime(repo, assert_faithful):
    import onnxruntime
    from transformers import AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(repo)(TEXTS, padding=True, truncation=True, return_tensors="np")
    assert_faithful(onnxruntime.InferenceSession(repo / "onnx/model.onnx").run(["sentence_embedding"], dict(inputs))[0])


@pytest.mark.parametrize("backend", ["node", "wasm"])
def test_transformers_js(repo, node_folder, assert_faithful, backend):
    found = json.loads(
        last_line("node", node_folder / "client.mjs", repo, backend, "sentence_embedding", json.dumps(TEXTS))
    )
    assert_faithful(found["values"])
    assert ("/repo/onnx/model_quantized.onnx" in found["fetched"]) == (backend == "wasm")


def test_the_cards_javascript(repo, node_folder):
    code = re.search(r"```js\n(.*?)```", (repo / "README.md").read_text(), re.DOTALL)[1]
    (node_folder / "card.mjs").write_text(code)
    assert last_line("node", node_folder / "card.mjs", folder=repo) == "[ 2, 384 ]"


@pytest.mark.parametrize("client", SCRIPTS)
def test_python_clients(repo, assert_faithful, client, tmp_path_factory):
    python = python_with(tmp_path_factory, client, REQUIREMENTS[client])
    script = f"import json, sys\nfolder, *texts = sys.argv[1:]\n{SCRIPTS[client]}\nprint(json.dumps(vectors))"
    assert_faithful(json.loads(last_line(python, "-c", script, repo, *TEXTS)))
