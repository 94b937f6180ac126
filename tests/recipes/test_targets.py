"""Recipes and fleets that name a target."""

import re

import pytest
import tiny
import yaml

import hfquant
from hfquant.errors import InputError
from hfquant.pipeline.fleet import read_fleet
from hfquant.targets.gguf import GGUF_TYPES
from hfquant.targets.gguf.file.mixes import MIXES
from hfquant.targets.recipes import load_for_target


def test_the_types_that_a_recipe_may_name_are_those_that_can_be_written():
    assert sorted([*MIXES, "auto"]) == sorted(GGUF_TYPES)


@pytest.mark.parametrize(
    ("given", "to", "name", "types"),
    [
        (None, "gguf", "Q4_K_M", ["Q4_K_M"]),
        ("iq4_Nl", "GGUF", "IQ4_NL", ["IQ4_NL"]),
        ("q4_k_m, Q8_0,q8_0,", "gguf", "GGUF", ["Q8_0", "Q4_K_M"]),
        ("AUTO", "gguf", "auto", ["auto"]),
        ({"to": "gguf", "types": ["f16", "Q2_K"], "name": "mine"}, None, "mine", ["F16", "Q2_K"]),
        ({"types": "Q6_K"}, "gguf", "Q6_K", ["Q6_K"]),
    ],
)
def test_gguf_types_in_every_spelling(given, to, name, types):
    recipe = load_for_target(given, to)
    assert (recipe.to, recipe.name, recipe.types) == ("gguf", name, types)
    assert load_for_target(recipe.resolved()).resolved() == recipe.resolved()


@pytest.mark.parametrize(
    ("given", "to", "message"),
    [
        ("Q4_K_M", None, "--to gguf"),
        ("q8_0,f16", "compressed-tensors", "--to gguf"),
        ("int4", "gguf", "int4 is not a recipe for GGUF"),
        ("q4_km", "gguf", "Did you mean 'Q4_K_M'"),
        ("Q8_0,auto", "gguf", "auto cannot be listed"),
        (",", "gguf", "at least one type"),
        ("absent.yaml", "gguf", "neither a recipe file"),
        (None, "ggfu", "Did you mean 'gguf'"),
        ({"to": "gguf", "method": "int8"}, None, "`method:` is for hfquant's own"),
        ({"extends": "int4"}, "gguf", "`extends:` is for hfquant's own"),
        ({"types": "Q8_0"}, None, "`types:` needs --to gguf"),
        ({"to": "gguf"}, "compressed-tensors", "has `to: gguf`, but"),
        ({"to": "gguf", "type": "Q8_0"}, None, "Did you mean 'types'"),
    ],
)
def test_a_recipe_for_the_wrong_target_says_what_to_do(given, to, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_for_target(given, to)


def test_a_target_is_never_ignored(source, run):
    for recipe in ({"to": "gguf"}, {"to": "compressed-tensors", "extends": "cuda-int8"}):
        with pytest.raises(InputError, match="only `convert` and `sync`"):
            hfquant.quantize(tiny.build("bert"), recipe)
    assert "needs --to gguf" in run("convert", source("bert"), "--gguf-base", "a.gguf", code=2).err
    assert "--to gguf" in run("compare", source("bert"), "--recipe", "Q8_0", code=2).err


def test_the_listed_types_print_as_recipes(run, tmp_path):
    assert {"int8-dynamic", *GGUF_TYPES} <= set(run("recipes").out.split())
    assert list(run("recipes", "--to", "gguf", "--json").json) == list(GGUF_TYPES)
    (tmp_path / "mine.yaml").write_text(run("recipes", "q5_k_m").out)
    recipe = load_for_target(tmp_path / "mine.yaml")
    assert (recipe.types, recipe.expect) == (["Q5_K_M"], list(GGUF_TYPES["Q5_K_M"].expect))
    assert recipe.default_expectations("Q5_K_M") == []


def test_a_fleet_mixes_targets(tmp_path):
    (tmp_path / "own.yaml").write_text("{to: gguf, types: Q6_K}")
    (tmp_path / "base.gguf").touch()
    models = [
        {"source": "a/a"},
        {"source": "a/b", "recipes": "Q8_0,q4_0", "gguf_base": "base.gguf"},
        {"source": "a/c", "to": None, "recipes": ["own.yaml", "int4"]},
        {"source": "a/d", "to": "compressed-tensors"},
    ]
    path, defaults = tmp_path / "models.yaml", {"to": "gguf", "destination": "me/{name}-{recipe}"}
    path.write_text(yaml.safe_dump({"defaults": defaults, "models": models}))
    members = read_fleet(path)
    assert [(member.repo, member.recipe.to) for member in members] == [
        ("me/a-Q4_K_M", "gguf"),
        ("me/b-GGUF", "gguf"),
        ("me/c-own", "gguf"),
        ("me/c-int4", None),
        ("me/d-cuda-int8-weight-only", "compressed-tensors"),
    ]
    assert members[1].recipe.gguf_base == str(tmp_path / "base.gguf")
    path.write_text("- {source: a/a, to: gguf, destination: me/a, recipes: [Q8_0, F16]}")
    with pytest.raises(InputError, match="with no brackets"):
        read_fleet(path)
