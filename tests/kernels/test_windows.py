"""The Windows DLL, cross-compiled by setup.py itself, and proven under Wine."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from hfquant.kernels.cpu import library

ROOT = Path(__file__).parents[2]
GCC = "x86_64-w64-mingw32-gcc"


def build(folder, compiler, **environment):
    command = [sys.executable, "setup.py", "build_ext", "--plat-name", "win-amd64", "--build-lib", folder]
    inherited = {name: value for name, value in os.environ.items() if name != "CIBUILDWHEEL"}
    return subprocess.run(
        command, cwd=ROOT, env=inherited | environment | {"CC": compiler}, capture_output=True, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("compiler", [GCC, "clang --target=x86_64-w64-mingw32"])
def test_the_dll_equals_the_reference_under_wine(compiler, tmp_path):
    if not all(map(shutil.which, (GCC, "wine", compiler.split()[0]))):
        pytest.skip("needs gcc-mingw-w64-x86-64, wine, wine64 and clang")
    if compiler != GCC:  # Clang does not find Debian's libgcc for MinGW
        compiler += f" -L{Path(subprocess.check_output([GCC, '-print-libgcc-file-name'], text=True)).parent}"
    built = build(tmp_path, compiler, CIBUILDWHEEL="1")
    assert built.returncode == 0, built.stderr
    dll = tmp_path / "hfquant/kernels/cpu/libhfquant.dll"

    # Alone in its folder, the DLL loads only if it exports every kernel and needs no runtime but Windows' own.
    harness, source = dll.with_name("harness.exe"), Path(__file__).with_name("kernel_harness.c")
    subprocess.run([GCC, "-O2", f"-I{ROOT}/hfquant/kernels/csrc", source, dll, "-o", harness], check=True)
    unwanted = "mscoree,mshtml,winedbg.exe="  # Wine would offer to download the first two, and wait in the last
    wine = {"WINEPREFIX": str(tmp_path / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": unwanted}
    done = subprocess.run(["wine", harness], env=os.environ | wine, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [library.INSTRUCTION_SETS[int(number)] for number in done.stdout.split()] == library.supported()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a compiler that is not for Windows")
def test_without_a_compiler_for_windows_an_install_goes_on_and_a_release_stops(tmp_path):
    install, release = build(tmp_path, "cc"), build(tmp_path, "no-such-compiler", CIBUILDWHEEL="1")
    assert install.returncode == 0 and "does not compile for 64-bit Windows" in install.stderr
    assert release.returncode and "need MinGW-w64" in release.stderr
    assert not list(tmp_path.rglob("*.dll"))


def test_windows_looks_for_a_dll_and_names_the_compilers_that_build_one(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "__file__", str(tmp_path / "library.py"))
    monkeypatch.setattr(library.ctypes, "CDLL", lambda path: Mock(path=Path(path)))
    monkeypatch.setattr(library.ctypes, "PYFUNCTYPE", Mock())
    monkeypatch.setattr(library.ctypes, "CFUNCTYPE", Mock())
    monkeypatch.setattr(sys, "platform", "win32")
    (tmp_path / "libhfquant.abi3.so").touch()  # built from WSL, in the same checkout
    assert "install MinGW-w64 or Clang" in library.load_library.__wrapped__()
    (tmp_path / "libhfquant.dll").touch()
    dll = library.load_library.__wrapped__()
    assert dll.path == tmp_path / "libhfquant.dll"
    dll.hfquant_use_openmp.assert_called_once_with(None, None, None)
