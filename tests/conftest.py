import gc
import logging
import os
import shutil
import signal
import subprocess
import sys
from functools import cache
from json import loads
from types import SimpleNamespace

import huggingface_hub
import pytest
import tiny
import torch
from hypothesis import settings
from loopback_hub import WRITE_TOKEN, Hub

import hfquant
from hfquant import cli
from hfquant.report import machine_load, timing

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# Where CI has installed every tool, only a test for another kind of machine may be skipped.
OTHER_MACHINES = ("needs a GPU", "needs the tools of x86 Linux")


def fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("HFQUANT_TEST_NO_SKIPS"):
        _, _, reason = report.longrepr
        if not reason.endswith(OTHER_MACHINES):
            report.outcome, report.longrepr = "failed", f"{reason}. HFQUANT_TEST_NO_SKIPS makes that a failure."
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_if_skipped((yield))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that torch and transformers have imported


@pytest.fixture(autouse=True, scope="session")
def brief_timings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "TURN_SECONDS", 0)
        patch.setattr(timing, "TOTAL_SECONDS", 0)
        patch.setattr(machine_load, "TOLERATED", float("inf"))  # the suite's other workers keep the machine busy
        patch.setattr(machine_load, "SHORTEST_WATCH_SECONDS", 0)
        patch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path_factory.mktemp("assets")))
        patch.setattr(
            huggingface_hub.utils._cache_assets,
            "HF_ASSETS_CACHE",
            str(tmp_path_factory.mktemp("assets")),
            raising=False,
        )
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The folder of a tiny float model. It is shared, so a test that changes one takes `copy_of` it."""
    return cache(lambda kind: tiny.save(tiny.build(kind), tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return tiny.save_images(tmp_path_factory.mktemp("photos"), 32)


@pytest.fixture(scope="session")
def converted(source, images, tmp_path_factory):
    @cache
    def convert(kind, recipe="int8-dynamic", benchmark=False):
        data = images if kind in ("resnet", "vit") else None
        return hfquant.convert(
            source(kind), recipe, tmp_path_factory.mktemp("out"), benchmark=benchmark, calibration=data
        ).folder

    return convert


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder, name="copy": shutil.copytree(folder, tmp_path / name)


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """The command line, in this process and in an empty folder. It must exit with `code`."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            cli.main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert stopped.value.code == code, err
        assert "Traceback" not in err
        return SimpleNamespace(out=out, err=err, json=loads(out) if "--json" in arguments and out else None)

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
    log = logging.getLogger("hfquant")
    log.handlers, log.propagate, log.level = [], True, logging.NOTSET


@pytest.fixture
def python(tmp_path):
    """Runs a script in a new process, and returns what it printed."""

    def python(script, *arguments, **environment):
        command = [sys.executable, "-c", script, *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return python


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points this process and its children at a loopback Hub, logged in with write access."""
    server, constants = Hub(), huggingface_hub.constants
    settings = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_XET": "1"}
    for name, value in (settings | {"HF_TOKEN": WRITE_TOKEN, "NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", settings["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # it keeps the endpoint it was made with
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    huggingface_hub.close_session()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield
