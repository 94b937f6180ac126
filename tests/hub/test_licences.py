"""The source's licence reaches the pushed card, however its own card was saved, or the push is refused."""

import json
from pathlib import Path

import peft
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import hfquant
from hfquant.hub.licences import LICENCE_FILE
from hfquant.hub.public_cache import keep_only_public
from hfquant.report.card_edits import card_metadata
from hfquant.report.inherit import UNREAD, licence_in, source_metadata

PLAIN = "---\nlicense: cc-by-nc-4.0\nlanguage:\n- no\n---\nМодель\n"
CUSTOM = {"license": "other", "license_name": "mine-1.0", "license_link": "LICENSE"}
CUSTOM_CARD = "---\n" + "".join(f"{key}: {value}\n" for key, value in CUSTOM.items()) + "---\n"


def licence_of(card, folder):
    (folder / "README.md").write_bytes(card if isinstance(card, bytes) else card.encode())
    return source_metadata(folder / "README.md").get("license")


def pushed_licence(hub, repo="me/m"):
    return licence_in(card_metadata(hub.repos[repo].files()["README.md"].decode()))


@pytest.mark.parametrize(
    "card",
    [
        *(PLAIN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1251")),
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\r\r\n", "  \n")),
        PLAIN.replace("language", "title: Модель\nlanguage").encode("cp1251"),
        PLAIN.replace("license", "title: My model: a small one\nlicense"),
        PLAIN.replace("license", 'title: "unclosed\nlicense'),
        PLAIN.replace("- no", "\t- no"),
        PLAIN.replace("license", "Licence").replace("cc-by-nc", "CC-BY-NC"),
        PLAIN.replace("\n---\n", "\n...\n"),
        "---\nlicense: cc-by-nc-4.0\n---",
    ],
)
def test_an_oddly_saved_card_gives_its_licence(card, tmp_path):
    assert licence_of(card, tmp_path) == "cc-by-nc-4.0"


@pytest.mark.parametrize(
    "card",
    [
        *(PLAIN.encode(encoding) for encoding in ("utf-16-le", "utf-32")),
        f"<!-- generated -->\n{PLAIN}",
        "---\nlicense: mit\n# never closed",
        "---\nlicense: mit\nlicense: gpl\n---\n",
        "---\nlicense:mit\n---\n",
        "---\nlicense: [mit\n---\n",
        "---\nlicense: {name: mit}\n---\n",
        "---\nlicense: other\nlicense_name: a: b\n---\n",
        "---\ntitle: a\n license: mit\n---\n",
        "---\nlicense: other\nlicense_name: своя\n---\n".encode("cp1251"),
    ],
)
def test_a_licence_in_doubt_is_marked_as_unread(card, tmp_path):
    assert licence_of(card, tmp_path) == UNREAD


@pytest.mark.parametrize(
    "card",
    ["", "---\n---\n", "# Model\n- **License:** [More Information Needed]", "---\na: b: c\nlicense: null\n---\n"],
)
def test_a_card_may_have_no_licence(card, tmp_path):
    assert licence_of(card, tmp_path) is None


@given(lines=st.lists(st.text("ab: -\t'\"[]{}#&*|>%!", max_size=8), max_size=4), place=st.integers(0, 4))
def test_no_flaw_around_a_licence_drops_it(tmp_path_factory, lines, place):
    entries = [f"k{number}: {line}" for number, line in enumerate(lines)]
    entries.insert(place, "license: mit")
    assert licence_of("\n".join(["---", *entries, "---"]), tmp_path_factory.mktemp("card")) in ("mit", UNREAD)


def test_licence_files_are_known_by_their_names():
    names = (
        "LICENSE",
        "LICENSE-2.0.txt",
        "LICENSE.APACHE2",
        "COPYING.LESSER",
        "Open Model License.pdf",
        "LICENSES/a.txt",
    )
    assert all(map(LICENCE_FILE.fullmatch, (*names, "MODEL_LICENSE", "USE_POLICY.md", "licence.html")))
    assert not any(map(LICENCE_FILE.fullmatch, ("license_plates.csv", "license.py", "data/LICENSE", "licensed.txt")))


def test_an_unread_licence_is_refused_until_the_card_names_it(hub, source, copy_of, run):
    (copy_of(source("bert"), "m") / "README.md").write_text("---\nlicense: [mit\n---\n")
    convert = ("convert", "m", "--no-benchmark", "-o", "out")
    assert "licence" in run(*convert, "--push", "me/m", code=2).err and not Path("out").exists()
    run(*convert)
    run("export", "out", "--to", "float", "-o", "float")
    for folder in ("out", "float"):
        assert "licence" in run("push", folder, "me/m", "--force", "--overwrite-repo", code=2).err and not hub.repos
    Path("out/README.md").write_text(Path("out/README.md").read_text().replace("license: ''", "license: mit"))
    run("push", "out", "me/m")
    assert pushed_licence(hub) == {"license": "mit"}


def test_a_licence_cannot_be_deleted_or_left_over_from_another_model(hub, source, converted, copy_of, run):
    card = copy_of(converted("bert"), "out") / "README.md"
    card.write_text(card.read_text().replace("license: mit\n", ""))
    assert "`license: mit`" in run("push", "out", "me/m", code=2).err

    repo = hub.add("me/m", {"README.md": b"---\nlicense: apache-2.0\n---\nMine.\n"})
    run("push", converted("bert"), "me/m", "--overwrite-repo")
    assert pushed_licence(hub) == {"license": "mit"} and repo.files()["README.md"].endswith(b"Mine.\n")
    for line, expected in ((b"", "mit"), (b"license: gpl\n", "gpl")):
        repo.commit(repo.files() | {"README.md": repo.files()["README.md"].replace(b"license: mit\n", line)})
        run("push", converted("bert"), "me/m")
        assert pushed_licence(hub) == {"license": expected}
    (copy_of(source("bert"), "m") / "README.md").write_text(CUSTOM_CARD)
    run("convert", "m", "--no-benchmark", "--push", "me/m")
    assert pushed_licence(hub) == CUSTOM


def test_a_model_saved_from_python_gets_its_sources_licence(hub, source, run):
    hub.add("them/m", tiny.contents(source("bert")) | {"README.md": CUSTOM_CARD.encode(), "LICENSE": b"terms"})
    hfquant.from_pretrained(hfquant.convert("them/m", benchmark=False).folder).save_pretrained("saved")
    run("push", "saved", "me/m")
    assert pushed_licence(hub) == CUSTOM and hub.repos["me/m"].files()["LICENSE"] == b"terms"
    del hub.repos["them/m"]
    assert "the source's is unknown" in run("push", "saved", "me/n", code=2).err


@pytest.fixture
def adapter(hub, tmp_path):
    """Puts an adapter of them/base on the Hub, with these files beside its own."""
    folder = tmp_path / "adapter"
    peft.get_peft_model(tiny.build("llama"), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(folder)
    settings = json.loads((folder / "adapter_config.json").read_text()) | {"base_model_name_or_path": "them/base"}
    own = tiny.contents(folder) | {"adapter_config.json": json.dumps(settings).encode()}
    return lambda files: hub.add("them/lora", own | files)


def test_an_adapter_answers_for_its_bases_licence_commit_and_privacy(hub, source, adapter, run):
    base = tiny.contents(source("llama"))
    convert = ("convert", "them/lora", "--no-benchmark", "-o", "out", "--overwrite", "--push", "me/m")
    adapter({})
    hub.add("them/base", base | {"README.md": b"---\nlicense: [mit\n---\n"}, gated=True)
    assert "licence" in run(*convert, code=2).err and "model.safetensors" not in hub.downloads()
    hub.add("them/base", base | {"README.md": CUSTOM_CARD.encode("utf-16")})
    run(*convert)
    assert pushed_licence(hub) == CUSTOM and hub.repos["me/m"].private
    hub.add("them/base", base)
    assert "another version of its base" in run(*convert, code=2).err


def test_an_adapter_with_a_licence_of_its_own_keeps_its_bases_too(hub, source, adapter, run):
    hub.add("them/base", tiny.contents(source("llama")) | {"README.md": CUSTOM_CARD.encode(), "LICENSE": b"base"})
    adapter({"README.md": b"---\nlicense: mit\n---\n", "LICENSE": b"own"})
    run("convert", "them/lora", "--no-benchmark", "--push", "me/m")
    files = hub.repos["me/m"].files()
    assert pushed_licence(hub) == {"license": "mit"} and b"also applies: other, mine-1.0" in files["README.md"]
    assert (files["LICENSE"], files["BASE_LICENSE"]) == (b"own", b"base")


def test_the_file_that_a_card_links_to_is_copied_and_exported(source, copy_of, run):
    model = copy_of(source("bert"), "m")
    (model / "README.md").rename(model / "readme.md")
    (model / "readme.md").write_text(CUSTOM_CARD.replace("LICENSE", "./our%20terms.pdf"))
    (model / "our terms.pdf").write_text("terms")
    run("convert", model, "--no-benchmark", "-o", "out")
    run("export", "out", "--to", "float", "-o", "float")
    assert Path("float/our terms.pdf").read_text() == "terms" and "mine-1.0" in Path("float/README.md").read_text()


def test_the_actions_cache_keeps_only_public_repos(hub, tmp_path):
    from huggingface_hub import hf_hub_download

    for name, settings in {"open": {}, "secret": {"private": True}, "gated": {"gated": True}}.items():
        hub.add(f"them/{name}", {"model.safetensors": f"weights of {name}".encode()}, **settings)
        hf_hub_download(f"them/{name}", "model.safetensors")
    keep_only_public(tmp_path / "cache")
    assert {data for data in tiny.contents(tmp_path / "cache").values() if b"weights" in data} == {b"weights of open"}
