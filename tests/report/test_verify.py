"""A file that is not the one that was measured is caught before it is exported or pushed."""

import pytest
import tiny

import hfquant
from hfquant.report.inspection import describe_folder
from hfquant.report.results import REPORT_FILE


def zero_second_half(path):
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))


@pytest.mark.parametrize("on_hub", [False, True])
def test_zeroed_weights_are_caught(converted, copy_of, run, hub, tmp_path, on_hub):
    folder = copy_of(converted("bert"))
    hub.add("me/sound", folder)
    assert run("inspect", "me/sound" if on_hub else folder, "--verify", "--json").json["verified"] is True
    zero_second_half(folder / "model.safetensors")
    hub.add("me/zeroed", folder)
    name = "me/zeroed" if on_hub else folder
    run("inspect", name)
    for command in (["inspect", name, "--verify"], ["export", name, "--to", "float", "-o", "out"]):
        assert "model.safetensors changed" in run(*command, code=2).err
    assert not (tmp_path / "out").exists()


def test_every_recorded_file_is_checked(converted, copy_of):
    folder = copy_of(converted("llama"))
    names = describe_folder(folder, verify=True).files.keys() - {"README.md"}
    assert names >= {"config.json", "tokenizer.json", "generation_config.json", "model.safetensors"}
    for name in names:
        sound = (folder / name).read_bytes()
        for damage in (zero_second_half, lambda path: path.unlink()):
            damage(folder / name)
            with pytest.raises(hfquant.InputError, match=f"{name}|lacks|holds a checkpoint"):
                describe_folder(folder, verify=True)
        (folder / name).write_bytes(sound)


def test_an_edit_by_hand_is_named_and_still_allowed(source, converted, copy_of, run):
    folder = copy_of(converted("llama"))
    tiny.edit_json(folder / "generation_config.json", lambda settings: settings.update(max_new_tokens=7))
    assert "generation_config.json changed" in run("inspect", folder, "--verify").err
    tiny.edit_json(folder / "config.json", lambda config: config.update(rms_norm_eps=1e-3))
    assert "config.json, generation_config.json changed" in run("inspect", folder, "--verify").err
    run("benchmark", folder, "--source", source("llama"), "--update-card")
    assert "changed" not in run("inspect", folder, "--verify").err


def test_a_folder_without_hashes_is_not_called_verified(converted, copy_of, run):
    folder = copy_of(converted("bert"))
    (folder / REPORT_FILE).unlink()
    shown = run("inspect", folder, "--verify", "--json")
    assert shown.json["verified"] is False and "no recorded hashes" in shown.err
