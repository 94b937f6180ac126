"""`hfquant sync` against the loopback Hub."""

import json
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest
import tiny
from huggingface_hub import HfApi, get_session

from hfquant.data.tables import MAX_BYTES
from hfquant.errors import InputError
from hfquant.hub.model_files import locate
from hfquant.pipeline.convert import Conversion
from hfquant.pipeline.fleet import read_fleet
from hfquant.pipeline.input_digests import InputDigests
from hfquant.targets.recipes import load_recipe
from hfquant.workbench.source_model import DataOptions

FLEET = """
defaults:
  destination: me/{name}-{recipe}
models:
  - source: them/a
    recipes: [int8-dynamic, own.yaml]
  - them/b
"""


@pytest.fixture
def fleet(hub, source, tmp_path):
    hub.add("them/a", source("bert"))
    hub.add("them/b", source("classifier"))
    (tmp_path / "own.yaml").write_text("extends: int4-rounded")
    (tmp_path / "models.yaml").write_text(FLEET)
    return tmp_path / "models.yaml"


def test_only_what_is_stale_is_converted(hub, fleet, source, run):
    def plan():
        return {row["destination"]: row["reason"] for row in run("sync", fleet, "--plan", "--json").json["include"]}

    assert plan() == dict.fromkeys(("me/a-int8-dynamic", "me/a-own", "me/b-int8-dynamic"), "it is new")
    assert [row["status"] for row in run("sync", fleet, "--only", "me/a-own", "--json").json] == ["pushed"]
    assert [row["status"] for row in run("sync", fleet, "--json").json] == ["pushed", "current", "pushed"]
    assert plan() == {}

    hub.add("them/b", source("bert"))
    fleet.with_name("own.yaml").write_text("extends: int8-dynamic")
    files = hub.repos["me/a-int8-dynamic"].files()
    hub.add(
        "me/a-int8-dynamic",
        files | {"config.json": files["config.json"].replace(b'"format_version": 1', b'"format_version": 0')},
    )
    assert list(plan().values()) == ["the format changed", "the recipe changed", "the source changed"]


def test_failures_stop_no_others_and_nothing_bad_or_unmeasured_is_published(hub, fleet, source, run):
    hub.add("them/pictures", source("vit"))
    models = ["them/absent", {"source": "them/a", "require": "cosine>=1"}, "them/pictures", "them/b"]
    fleet.write_text(json.dumps({"defaults": {"destination": "me/{name}"}, "models": models}))
    results = run("sync", fleet, "--json", code=2).json
    assert [row.get("exit_code") for row in results] == [2, 3, 3, None]
    assert [name for name in hub.repos if name.startswith("me/")] == ["me/b"]


def test_a_waiting_pull_request_is_not_made_twice(hub, fleet, run):
    fleet.write_text("- {source: them/a, destination: me/a, create_pr: true}")
    assert [run("sync", fleet, "--json").json[0]["status"] for _ in range(2)] == ["pushed", "current"]
    assert len(hub.repos["me/a"].pull_requests) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must hold `models:`"),
        ("models:\n\t- a/b", "not tabs"),
        ("```yaml\n- a/b\n```", "Remove Markdown's"),
        ("- a/b\n---\n- a/c", "second document"),
        ("- source: a/b\n  destination: {owner}/b", "starts with { in quotes"),
        ("- {source: a/b, destination: me/b, branch: 1.10}", "valid string. Put it in quotes"),
        ("modles: []", "Did you mean 'models'"),
        ("- {source: a/b}", "model 1: destination"),
        ("- {source: a/b, destination: 'me/{name.__class__}'}", "may use only"),
        ("- {source: a/b, destination: me/b, recipes: [int4, pq-2bit]}", "sends two models"),
        ("[{source: a/b, destination: me/b}, {source: a/c, destination: me/b, branch: main}]", "sends two models"),
        ("- {source: a/b, destination: me/b, max_size: big}", "model 1: 'big' is not a size"),
    ],
)
def test_a_bad_fleet_names_its_cause(run, tmp_path, text, message):
    (tmp_path / "models.yaml").write_text(text)
    assert message in run("sync", "models.yaml", code=2).err


def statuses(run, fleet, *options, code=0):
    return [row["status"] for row in run("sync", fleet, "--json", *options, code=code).json]


def reason(run, fleet, *options, **entry):
    """Why a fleet of this one entry is stale, or None. The entry is left in the file."""
    fleet.write_text(json.dumps([{"source": "them/a", "destination": "me/a"} | entry]))
    stale = run("sync", fleet, "--plan", "--json", *options).json["include"]
    return stale[0]["reason"] if stale else None


def write_texts(path, word):
    path.parent.mkdir(exist_ok=True)
    path.write_text("text,other,label\n" + "".join(f"the {word} {i},a {word} {i},{i % 2}\n" for i in range(4)))


def test_each_changed_setting_makes_a_repo_stale(hub, fleet, run, tmp_path):
    write_texts(tmp_path / "fit" / "a.csv", "cat")
    write_texts(tmp_path / "check.csv", "dog")
    entry = {
        "calibration": "fit",
        "eval_data": "check.csv",
        "column": "text",
        "require": ["cosine>=0.5", "megabytes<9"],
    }
    entry |= {"install_line": "pip install x"}
    assert reason(run, fleet, **entry) == "it is new" and statuses(run, fleet) == ["pushed"]
    assert str(tmp_path).encode() not in hub.repos["me/a"].files()["hfquant_report.json"]
    for change, expected in [
        ({}, None),
        ({"require": ["megabytes < 9.0", "cosine>=0.5"], "private": False}, None),
        ({"require": "cosine>=0.6"}, "the requirements changed"),
        ({"max_size": "1MB"}, "the requirements changed"),
        ({"calibration": None}, "the calibration data changed"),
        ({"eval_data": "fit/a.csv"}, "the evaluation data changed"),
        ({"effort": "low"}, "the recipe changed"),
        ({"column": "other"}, "the column changed"),
        ({"label_column": "label"}, "the label column changed"),
        ({"encoding": "cp1251"}, "the encoding changed"),
        ({"trust_remote_code": True}, "trust_remote_code changed"),
        ({"install_line": None}, "the install line changed"),
        ({"private": True}, "the privacy changed"),
    ]:
        assert reason(run, fleet, **entry | change) == expected, change
    assert reason(run, fleet, "--require", "cosine>=0.6", **entry) == "the requirements changed"
    assert reason(run, fleet, "--force", **entry) == "it was forced"

    write_texts(tmp_path / "check.csv", "dog")
    (tmp_path / "fit" / ".DS_Store").write_text("litter")
    assert reason(run, fleet, **entry) is None
    write_texts(tmp_path / "check.csv", "cow")
    assert reason(run, fleet, **entry) == "the evaluation data changed"
    write_texts(tmp_path / "fit" / "b.csv", "hen")
    assert reason(run, fleet, **entry) == "the calibration data changed"


def test_digests_follow_urls_datasets_listed_images_and_base_models(hub, source, images, tmp_path, monkeypatch):
    def inputs(name, data=None):
        return InputDigests().of(Conversion(load_recipe("int4"), DataOptions(data)), locate(name))

    def follows(change, *arguments):
        before, again = inputs(*arguments), inputs(*arguments)
        change()
        return before == again != inputs(*arguments)

    hub.add("them/a", source("bert"))
    hub.add("them/data", {"a.txt": b"one"})
    client, send = get_session(), get_session().send

    def over_plain_http(request, **options):
        request.url = request.url.copy_with(scheme="http", port=hub.server_port)
        return send(request, **options)

    monkeypatch.setattr(client, "send", over_plain_http)
    url = f"https://127.0.0.1:{hub.server_port}/them/data/resolve/main/a.txt"
    assert follows(lambda: hub.add("them/data", {"a.txt": b"two"}), "them/a", url)

    monkeypatch.setattr(HfApi, "dataset_info", HfApi.model_info)  # the loopback Hub keeps only one kind of repo
    assert follows(lambda: hub.add("them/data", {"a.txt": b"three"}), "them/a", "them/data:plain@test")
    with pytest.raises(InputError, match="no such dataset"):
        inputs("them/a", "them/absent")

    hub.add("them/lora", {"adapter_config.json": b'{"base_model_name_or_path": "them/a"}'})
    assert follows(lambda: hub.add("them/a", source("bert")), "them/lora")

    first, second = sorted(path for path in images.rglob("*") if path.is_file())[:2]
    photo = shutil.copy(first, tmp_path)
    (tmp_path / "photos.csv").write_text(f"file_name,label\n{first.name},cat\n")
    assert follows(lambda: shutil.copy(second, photo), source("vit"), str(tmp_path / "photos.csv"))


def test_missing_or_oversized_data_fails_the_plan(fleet, run, tmp_path):
    fleet.write_text("- {source: them/a, destination: me/a, eval_data: check.csv}")
    assert "does not exist" in run("sync", fleet, "--plan", code=2).err
    with (tmp_path / "check.csv").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    assert "over the limit" in run("sync", fleet, "--plan", code=2).err


def test_what_convert_pushed_is_current_until_a_setting_changes(fleet, run):
    run("convert", "them/a", "--push", "me/a", "--no-benchmark")
    assert reason(run, fleet) is None
    assert reason(run, fleet, encoding="cp1251") == "the encoding changed"


def test_a_result_whose_data_has_no_digest_is_converted_once(fleet, run, tmp_path):
    (tmp_path / "texts.txt").write_text("The ferry leaves at noon.\nIt rains.\n")
    run("convert", "them/a", "--push", "me/a", "--no-benchmark", "--eval-data", "texts.txt")
    assert reason(run, fleet) == "the evaluation data changed"
    assert reason(run, fleet, eval_data="texts.txt") == "the evaluation data was not recorded"
    assert statuses(run, fleet) == ["pushed"] and reason(run, fleet, eval_data="texts.txt") is None


def test_a_report_without_inputs_is_converted_once(fleet, run, tmp_path):
    run("convert", "them/a", "-o", "old", "--no-benchmark")
    tiny.edit_json(tmp_path / "old/hfquant_report.json", lambda report: report.pop("inputs"))
    run("push", "old", "me/a")
    assert reason(run, fleet) == "its data and settings were not recorded"
    assert statuses(run, fleet) == ["pushed"] and reason(run, fleet) is None


def test_a_search_is_current_until_its_goal_changes(fleet, run):
    assert reason(run, fleet, recipes="auto", max_size="9MB") and statuses(run, fleet) == ["pushed"]
    assert reason(run, fleet, recipes="auto", max_size="9MB") is None
    assert reason(run, fleet, recipes="auto", max_size="8MB") == "the requirements changed"


def test_a_repo_of_the_wrong_visibility_fails_before_any_work(hub, fleet, run):
    assert reason(run, fleet) and statuses(run, fleet) == ["pushed"]
    assert "me/a is public" in run("sync", fleet, "--private", code=2).err
    hub.repos["them/a"].private = True
    assert "The source is private or gated" in run("sync", fleet, code=2).err
    hub.repos["me/a"].private = True
    assert statuses(run, fleet) == ["current"]
    assert "me/a is private" in run("sync", fleet, "--public", code=2).err
    assert reason(run, fleet, private=True) is None
    assert "does not overrule" in run("sync", fleet, "--public", code=2).err


def test_options_apply_to_the_whole_fleet(hub, fleet, run):
    reason(run, fleet)
    assert statuses(run, fleet, "--require", "cosine>1", "--force", code=3) == ["failed"]
    options = ("--private", "--branch", "next", "--create-pr", "--install-line", "pip install x")
    assert statuses(run, fleet, *options) == ["pushed"] and statuses(run, fleet, *options) == ["current"]
    repo = hub.repos["me/a"]
    assert repo.private and "config.json" not in repo.files() | repo.files("next")
    assert b"pip install x" in repo.files("refs/pr/1")["README.md"]
    assert statuses(run, fleet, *options, "--force") == ["pushed"]


def test_a_failed_upload_keeps_the_folder_and_says_how_to_push_it(hub, fleet, run, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch space").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    reason(run, fleet, branch="next", private=True)
    hub.fail("/commit/", 400)
    [result] = run("sync", fleet, "--json", code=1).json
    command = shlex.split(re.search(r"`hfquant (push .+?)`", result["reason"])[1])
    assert command[1] == result["folder"] and "--private" in command
    run(*command)
    assert statuses(run, fleet) == ["current"] and "config.json" not in hub.repos["me/a"].files()
    assert statuses(run, fleet, "--force") == ["pushed"]
    assert list(scratch.glob("hfquant-*")) == [Path(result["folder"]).parent]


def test_a_large_fleet_loads_each_recipe_once_and_has_a_limit(tmp_path, monkeypatch):
    loaded, path = [], tmp_path / "models.yaml"
    monkeypatch.setattr(
        "hfquant.pipeline.fleet.load_for_target", lambda name, *rest, **files: loaded.append(name) or load_recipe(name)
    )
    entry = (
        "- {{source: a/m{0}, destination: me/m{0}, recipes: [int4], require: [kl<1], encoding: gbk, private: true}}\n"
    )
    path.write_text("".join(map(entry.format, range(5000))))
    members = read_fleet(path)
    assert (len(members), members[-1].repo, members[-1].conversion.data.encoding) == (5000, "me/m4999", "gbk")
    assert loaded == ["int4"]
    path.write_text(
        json.dumps({"defaults": {"destination": "me/x", "recipes": ["int4"] * 15_000}, "models": ["a", "b"]})
    )
    with pytest.raises(InputError, match="limit of 20,000 destinations"):
        read_fleet(path)
