import pytest
import tiny

import hfquant
from hfquant.common.resources import built_in_recipes
from hfquant.loader.float_weights import FloatWeights
from hfquant.recipes.load import built_in_recipe
from hfquant.recipes.plan import make_plan
from hfquant.recipes.requirements import size_limit
from hfquant.targets.recipes import load_recipe


def formats(recipe, kind="llama"):
    return {
        job.weight.layer: job.encoding.format
        for job in make_plan(FloatWeights.in_memory(tiny.build(kind)), load_recipe(recipe)).jobs
    }


FOR_CHECKPOINTS = {name for name in built_in_recipes() if not built_in_recipe(name).to}  # tests/targets has the others


@pytest.mark.parametrize("name", sorted(FOR_CHECKPOINTS - {"auto", "pq-iterative"}))
def test_each_built_in_recipe_converts_and_reloads(converted, name):
    found = tiny.output(hfquant.from_pretrained(converted("llama", name)))
    assert tiny.error(found, tiny.output(tiny.build("llama"))) < (
        0.7 if "2bit" in name else 0.3 if "4" in name else 0.08
    )
    assert load_recipe(converted("llama", name) / "hfquant_recipe.yaml").resolved() == load_recipe(name).resolved()


def test_rules_apply_in_order_by_name_kind_and_attribute():
    rules = [
        {"name": "mlp", "method": "pq", "options": {"block": 2, "centroids": 16}},
        {"name": "layers.1.mlp.*_proj", "where": {"in_features": 136}, "method": "pq", "options": {"block": 8}},
        {"kind": "head", "skip": True},
    ]
    found = formats({"method": "int8", "rules": rules})
    assert "model.embed_tokens" not in found and found["model.layers.0.self_attn.q_proj"].name == "int8"
    assert [(f.block, f.centroids) for name, f in found.items() if "down" in name] == [(2, 16), (8, 16)]


def test_a_size_may_be_a_share_of_the_model():
    found = formats({"method": "int8", "rules": [{"smaller_than": "5%", "skip": True}]})
    assert "model.layers.0.mlp.up_proj" in found and "model.layers.0.self_attn.q_proj" not in found


def test_one_file_can_describe_a_whole_conversion(hub, source, run, tmp_path):
    hub.add("them/model", source("bert"))
    text = "extends: int8-dynamic\r\nsource: them/model\r\ndestination: me/small\r\nrequire: cosine>=0.9\r\n"
    (tmp_path / "my recipe.yml").write_text(text, encoding="utf-16")
    assert run("convert", "--recipe", "my recipe.yml", "--json").json["repo"] == "me/small"
    assert (tmp_path / "model-my-recipe" / "README.md").exists()


BOMB = "a0: &a0 [1]\n" + "".join(f"a{i}: &a{i} [{', '.join([f'*a{i - 1}'] * 9)}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("metod: int8", "Did you mean 'method'"),
        ("method: int9", "Did you mean 'int"),
        ("method: pq\noptions: {blok: 2}", "Did you mean 'block'"),
        ("method: pq\noptions: {block: 0}", "greater than or equal to 1"),
        ("method: int8\nrules: [{name: qurey, skip: true}]", "matches no layer. Did you mean 'query'"),
        ("method: int8\nrules: [{name: query}]", "needs either skip"),
        ("method: int8\nrules: [{name: '*', skip: true}]", "would quantize nothing"),
        ("method: int8\nrules: [{name: *.query, skip: true}]", "in quotes"),
        ("method: int8\nmethod: int4", "given twice"),
        ("method: int8\nrequire: [cosin>=1]", "Did you mean 'cosine'"),
        ("method: int8\nrequire: [kl<1]", "has no figure kl"),
        ("method: pq\nfinetune: {updates: 3, epochs: 3}", "not both"),
        ("- int8", "keys and values"),
        ("method: !!python/name:os.system", "not valid YAML"),
        ("[" * 5000, "nests deeper"),
        (BOMB, "more than the limit"),
        ("#" * 1_000_001, "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_recipe_names_its_cause(source, run, tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    assert message in run("convert", source("bert"), "--recipe", "bad.yaml", code=2).err


def test_a_mistyped_name_gets_the_nearest(run):
    assert "Did you mean 'int8-dynamic'" in run("convert", "any", "--recipe", "int8-dynamc", code=2).err
    assert run("recipes", "--json").json.keys() == built_in_recipes().keys()


def test_fairseq_yaml_is_read_as_meant(tmp_path):
    text = r"""
n_centroids:
  Linear: {key: in_features, value: {"*": 64, 136: 16}}
block_sizes:
  Linear: {key: fuzzy_name, value: {q_proj: 2, attn: 8, "*": 4}}
layers_to_quantize:
  - layers\\.\d+\\.mlp
  - model\\.layers\\.\d+\\.self_attn\\.(q|k)_proj
"""
    (tmp_path / "fairseq.yaml").write_text(text)
    found = {name.rpartition(".")[2]: (f.block, f.centroids) for name, f in formats(tmp_path / "fairseq.yaml").items()}
    assert found == {
        "q_proj": (2, 64),
        "k_proj": (8, 64),
        "gate_proj": (4, 64),
        "up_proj": (4, 64),
        "down_proj": (4, 16),
    }
    (tmp_path / "fairseq.yaml").write_text(text + "  - decoder\n")
    with pytest.raises(hfquant.InputError, match=r"Stage 3 \(decoder\) matches no layer"):
        formats(tmp_path / "fairseq.yaml")


def test_sizes():
    assert [size_limit(size).bound for size in ("90MB", "1.5 gb", "2MiB", "500k", 3_000_000)] == [
        90,
        1500,
        2.097152,
        0.5,
        3,
    ]
    with pytest.raises(hfquant.InputError, match="with its unit"):
        size_limit("90")
