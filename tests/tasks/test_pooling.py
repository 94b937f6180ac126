"""A card measures the vectors that sentence-transformers gives, or says that it does not."""

import json

import pytest
import tiny
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import hfquant
from hfquant.data.samples import Sample
from hfquant.tasks import task_for

TEXTS = ["the first one", "and a second , which is longer than the first ."]
HEADS = {
    "residual": lambda: [modules.Pooling(64, ("cls", "max")), modules.Dense(128, 32, use_residual=True)],
    "same-width residual": lambda: [modules.Pooling(64), modules.Dropout(), modules.Dense(64, 64, use_residual=True)],
    "on tokens": lambda: [
        modules.Dense(64, 16, activation_function=torch.nn.GELU(), module_input_name="token_embeddings"),
        modules.Normalize(module_input_name="token_embeddings"),
        modules.Pooling(16, "weightedmean"),
        modules.LayerNorm(16),
    ],
}


def save(source, folder, head, **options):
    model = SentenceTransformer(modules=[modules.Transformer(str(source("bert"))), *head], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


@pytest.mark.parametrize("truncate_dim", [None, 8])
@pytest.mark.parametrize("head", HEADS)
@torch.no_grad()
def test_vectors_equal_those_of_sentence_transformers(source, tmp_path, head, truncate_dim):
    folder, model = save(source, tmp_path, HEADS[head](), truncate_dim=truncate_dim), tiny.build("bert")
    found = task_for(model, folder).embed(model, [Sample(text) for text in TEXTS])
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_a_model_loaded_by_its_id_is_pooled_as_its_repo_says(source, tmp_path, hub):
    folder, model = save(source, tmp_path / "repo", HEADS["residual"](), truncate_dim=8), tiny.build("bert")
    files = tiny.contents(folder)
    hub.add("me/embedder", files)
    found = task_for(model, "me/embedder").embed(model, [Sample(text) for text in TEXTS])
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)

    hub.add("me/broken", {name: data for name, data in files.items() if "Pooling" not in name})
    with pytest.raises(hfquant.InputError, match="says how me/broken pools its tokens"):
        task_for(model, "me/broken")


@pytest.mark.parametrize("step", ["CNN module", "Pooling module of my_package", "vector for each token"])
def test_a_step_that_is_not_reproduced_is_named_on_the_card(source, tmp_path, step):
    head = {
        "CNN module": [modules.CNN(64, 8, [1]), modules.Pooling(8)],
        "vector for each token": [modules.Dense(64, 16, module_input_name="token_embeddings")],
    }.get(step, [modules.Pooling(64)])
    folder = save(source, tmp_path / "source", head)
    if "my_package" in step:
        listed = json.loads((folder / "modules.json").read_text())
        listed[1]["type"] = "my_package.Pooling"
        (folder / "modules.json").write_text(json.dumps(listed))
    result = hfquant.convert(folder, output=tmp_path / "out")
    card = (result.folder / "README.md").read_text().replace("&#95;", "_")
    assert f"does not reproduce its {step}" in card and result.figures["cosine"] > 0.99
    with pytest.raises(hfquant.InputError, match="no embedding ranges"):
        hfquant.EmbeddingCodec.from_pretrained(result.folder)
