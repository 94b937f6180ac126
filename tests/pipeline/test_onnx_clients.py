"""The real clients read a converted all-MiniLM-L6-v2 from its folder, as it is.

They are installed under HFQUANT_TEST_CLIENTS, which keeps them between runs, or else in a temporary folder.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import hfquant

pytestmark = pytest.mark.slow

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The ferry leaves at noon.", "Hi", "A vaccine trains the immune system without causing the disease. " * 15]
# sentence-transformers runs ONNX through optimum-onnx, which needs transformers 4.
PYTHON_CLIENTS = ["sentence-transformers[onnx]<6", "optimum-onnx>=0.1", "transformers~=4.57", "huggingface-hub<1"]
PYTHON_CLIENTS += ["fastembed"]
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

    expected = SentenceTransformer(MODEL, device="cpu").encode(TEXTS, convert_to_tensor=True)

    def check(vectors):
        assert torch.cosine_similarity(torch.tensor(vectors), expected).min() > 0.998
        assert torch.allclose(torch.tensor(vectors).norm(dim=1), torch.ones(len(TEXTS)), atol=1e-4)

    return check


@pytest.fixture(scope="module")
def clients(tmp_path_factory):
    return Path(os.environ.get("HFQUANT_TEST_CLIENTS") or tmp_path_factory.mktemp("clients")).resolve()


def install(*command, folder=None):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"A client could not be installed: {done.stderr[-300:]}")


def printed(*command, folder=None):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout.splitlines()[-1]


@pytest.fixture(scope="module")
def node_folder(clients):
    if not (npm := shutil.which("npm")):
        pytest.skip("Node.js is not installed")
    (folder := clients / "js").mkdir(parents=True, exist_ok=True)
    if not (folder / "node_modules" / "@huggingface").exists():  # the scripts would fetch CUDA libraries
        install(npm, "install", "--prefix", folder, "--ignore-scripts", "@huggingface/transformers")
    shutil.copyfile(Path(__file__).parents[1] / "helpers" / "transformers_js_client.mjs", folder / "client.mjs")
    return folder


@pytest.fixture(scope="module")
def other_python(clients):
    python = clients / "python" / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not python.parent.exists():
        install(sys.executable, "-m", "venv", clients / "python")
    own_torch = f"torch=={torch.__version__.partition('+')[0]}"
    install(python, "-m", "pip", "install", own_torch)
    install(python, "-m", "pip", "install", own_torch, *PYTHON_CLIENTS)
    return python


def test_onnxruntime(repo, assert_faithful):
    import onnxruntime
    from transformers import AutoTokenizer

    inputs = AutoTokenizer.from_pretrained(repo)(TEXTS, padding=True, return_tensors="np")
    assert_faithful(onnxruntime.InferenceSession(repo / "onnx/model.onnx").run(["sentence_embedding"], dict(inputs))[0])


@pytest.mark.parametrize("backend", ["node", "wasm"])
def test_transformers_js(repo, node_folder, assert_faithful, backend):
    found = json.loads(
        printed("node", node_folder / "client.mjs", repo, backend, "sentence_embedding", json.dumps(TEXTS))
    )
    assert_faithful(found["values"])
    assert ("/repo/onnx/model_quantized.onnx" in found["fetched"]) == (backend == "wasm")


def test_the_cards_javascript(repo, node_folder):
    code = re.search(r"```js\n(.*?)```", (repo / "README.md").read_text(), re.DOTALL)[1]
    (node_folder / "card.mjs").write_text(code)
    assert printed("node", node_folder / "card.mjs", folder=repo) == "[ 2, 384 ]"


@pytest.mark.parametrize("client", SCRIPTS)
def test_python_clients(repo, other_python, assert_faithful, client):
    script = f"import json, sys\nfolder, *texts = sys.argv[1:]\n{SCRIPTS[client]}\nprint(json.dumps(vectors))"
    assert_faithful(json.loads(printed(other_python, "-c", script, repo, *TEXTS)))
