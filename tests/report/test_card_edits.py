"""What a person adds to a card outlives every way of generating it again."""

import hashlib
import random
import re

import pytest
import tiny
import yaml
from huggingface_hub import ModelCard

from hfquant import InputError
from hfquant.report.card import dataset_type, for_repo
from hfquant.report.card_edits import mark_card, merge_card
from hfquant.report.results import Report

BODY = """# Model

This is a local model, quantized by hfquant. The source's licence and limits apply. It is {}x smaller.

model_id = "."
const modelId = "./";
"""


def metadata(number):
    result = {"task": {"type": "t"}, "dataset": {"name": "d", "type": "d"}, "metrics": [{"type": "a", "value": number}]}
    index = [{"name": "m", "results": [result]}]
    return yaml.safe_dump({"license": "mit", "tags": ["hfquant", f"int{number}"], "model-index": index})


def card(number):
    return mark_card(metadata(number), BODY.format(number))


def unmarked(number):
    return f"---\n{metadata(number)}---\n\n{BODY.format(number)}"


def front(text):
    return yaml.safe_load(text.split("---\n")[1])


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_unedited_cards_are_replaced(newline):
    saved = card(8).replace("\n", newline)
    assert merge_card(saved, card(4)) == merge_card(for_repo(saved, "me/model"), card(4)) == card(4)


def test_metadata_changes_are_kept_and_generated_entries_renewed():
    edited = card(8).replace("- hfquant\n", "- mine # why\n").replace("license: mit", "license: gpl\nlanguage: [no]")
    edited = edited.replace("      value: 8\n", "      value: 8\n    - type: own\n      value: 1\n")
    for number in (4, 2):
        edited = merge_card(edited, card(number))
        data = front(edited)
        assert (data["license"], data["language"], data["tags"]) == ("gpl", ["no"], [f"int{number}", "mine"])
        (model,) = data["model-index"]
        assert model["results"][0]["metrics"] == [{"type": "a", "value": number}, {"type": "own", "value": 1}]
        assert "# why" in edited


def test_the_hubs_metadata_editor_makes_no_generated_entry_look_added():
    resaved = ModelCard(card(8))
    resaved.data.tags.append("mine")
    expected = front(card(4)) | {"tags": ["hfquant", "int4", "mine"]}
    assert front(merge_card(str(resaved), card(4))) == expected


@pytest.mark.parametrize("seed", range(20))
def test_both_sides_additions_are_kept_once(seed):
    chance = random.Random(seed)
    notes = [f"Note {i}." for i in range(5)] + ["```\none\n\ntwo\n```"]

    def annotated(number):
        above, below = (["Intro.", "Warning."], notes)
        above, below = ([note for note in side if chance.random() < 0.5] for side in (above, below))
        text = card(number).replace("<!-- hfquant:begin", "\n\n".join([*above, "<!-- hfquant:begin"]))
        return "\n\n".join([text.rstrip(), *below]), {*above, *below}

    (existing, theirs), (fresh, ours) = annotated(8), annotated(4)
    merged = merge_card(existing, fresh)
    assert all(merged.count(note) == 1 for note in theirs | ours) and "4x" in merged and "8x" not in merged
    assert merge_card(merged, card(4)).strip() == merged.strip()
    assert merge_card(merged, fresh).strip() == merged.strip()


def test_an_edit_in_the_block_is_kept_or_refused():
    edited = card(8).replace("# Model", "# My model")
    assert merge_card(edited, card(8)) == merge_card(card(8), edited) == edited
    with pytest.raises(InputError, match="edited between"):
        merge_card(edited, card(4))
    emptied = re.sub(r"(?s)# My model.*(?=<!-- hfquant:end)", "", edited)
    assert merge_card(emptied + "\nMine.\n", card(4)) == card(4) + "\nMine.\n"


@pytest.mark.parametrize("text", [unmarked(8), unmarked(8) + "\nMine.\n", unmarked(8).replace("# Model", "# Mine")])
def test_generated_text_without_markers_is_refused(text):
    for existing, fresh in ((text, card(4)), (card(4), text)):
        with pytest.raises(InputError, match="without the hfquant:begin"):
            merge_card(existing, fresh)
    assert merge_card("", text) == merge_card(text, text) == text  # so its folder can still be pushed


def test_a_card_that_a_person_wrote_is_kept():
    own = merge_card("---\nlicense: gpl\n---\nAll mine.\n", card(4))
    assert own.endswith("-->\n\nAll mine.\n") and front(own)["license"] == "gpl"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.partition("<!-- hfquant:end")[0] + "Mine.", "one hfquant:begin"),
        (lambda text: text + card(2).split("---\n")[2], "one hfquant:begin"),
        (lambda text: text.replace("license: mit", "license: [mit"), "not valid YAML"),
        (lambda text: text.replace("license: mit", "license: bsd"), "same value in both"),
    ],
)
def test_what_cannot_be_merged_is_refused(damage, message):
    with pytest.raises(InputError, match=message):
        merge_card(damage(card(8)), card(4).replace("license: mit", "license: gpl"))


def test_text_in_the_block_cannot_close_it():
    markers = "\n".join(line for line in card(8).splitlines() if line.startswith("<!--"))
    forged = mark_card(metadata(8), f"{markers}\nstale\n{markers}")
    assert merge_card(forged + "\nMine.\n", card(4)) == card(4) + "\nMine.\n"


@pytest.mark.parametrize("command", ["convert", "export", "benchmark", "compare"])
def test_commands_keep_additions_and_refuse_an_edited_block(source, converted, run, tmp_path, command):
    model, readme = source("bert"), tmp_path / "out" / "README.md"
    first = {
        "export": ["export", converted("bert"), "--to", "float", "-o", "out", "--no-benchmark"],
        "compare": ["compare", model, "--recipe", "int8-dynamic", "-o", "out"],
    }.get(command, ["convert", model, "-o", "out", "--no-benchmark"])
    again = [*first, "--overwrite"]
    if command == "benchmark":
        again = ["benchmark", "out", "--source", model, "--update-card"]
    elif command == "compare":
        readme = tmp_path / "out" / "int8-dynamic" / "README.md"
    run(*first)
    edited = readme.read_text().replace("license: mit", "license: gpl") + "\n## Für uns\n"
    readme.write_bytes(edited.replace("\n", "\r\n").encode("utf-8-sig"))
    run(*again)
    text = readme.read_text()
    assert text.endswith("-->\n\n## Für uns\n") and front(text)["license"] == "gpl" and text.count("## Method") == 1
    assert Report.read(readme.parent).files["README.md"] == sha256(text)

    readme.write_text(text.replace("## Method", "## My method"))
    before = tiny.contents(tmp_path)
    assert "edited between" in run(*again, code=2).err
    assert tiny.contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nyu-mll/glue", "nyu-mll/glue"),
        ("données été.csv", "donnees-ete.csv"),
        ("a/b/c.csv", "a-b-c.csv"),
        ("数据", "custom"),
    ],
)
def test_a_dataset_type_is_shaped_like_a_dataset_id(name, expected):
    assert dataset_type(name) == expected
