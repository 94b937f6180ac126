"""What pyproject.toml cannot say: the optional C library, and data folders that live beside the package."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

KERNELS = Path("hfquant/kernels/csrc")
FLAGS = ["-O3", "-fno-math-errno", "-fno-trapping-math", "-fno-wrapv", "-fno-strict-aliasing", "-ffp-contract=off"]
# On Windows GCC spills AVX registers with aligned moves to a stack that it has not aligned (GCC bug 54412), so the
# assembler makes those moves unaligned. With -static, the DLL needs none of MinGW's own beside it.
MINGW_GCC_FLAGS = ["-Wa,-muse-unaligned-vector-move", "-static"]


class BuildLibrary(build_ext):
    """For Windows, builds a plain DLL. setuptools would want MSVC, which lacks GNU C's extensions, and a PyInit."""

    def get_ext_filename(self, fullname: str) -> str:
        if self.plat_name.startswith("win"):
            return f"{Path(*fullname.split('.'))}.dll"
        return super().get_ext_filename(fullname)

    def build_extension(self, ext: Extension) -> None:
        if not self.plat_name.startswith("win"):
            return super().build_extension(ext)
        dll = Path(self.get_ext_fullpath(ext.name))
        dll.parent.mkdir(parents=True, exist_ok=True)
        for compiler in windows_compilers():
            try:
                return build_dll(compiler, ext.sources, dll)
            except (OSError, subprocess.CalledProcessError) as error:
                self.warn(f"{compiler[0]} could not build the kernels: {error}")
        raise CompileError("the kernels need MinGW-w64's gcc, or clang, on PATH or in CC")


def windows_compilers() -> list[list[str]]:
    if chosen := os.environ.get("CC"):
        return [[chosen] if shutil.which(chosen) else shlex.split(chosen)]  # a path may hold spaces and backslashes
    return [[path] for name in ("gcc", "clang") if (path := shutil.which(name))]


def build_dll(compiler: list[str], sources: list[str], dll: Path) -> None:
    macros = subprocess.check_output([*compiler, "-dM", "-E", "-"], input=b"").split()
    if b"_WIN64" not in macros:
        raise OSError("it does not compile for 64-bit Windows")  # Cygwin's, or the old 32-bit MinGW
    own_flags = [] if b"__clang__" in macros else MINGW_GCC_FLAGS
    subprocess.run([*compiler, "-shared", *FLAGS, *own_flags, *sources, "-o", dll], check=True)


setup(
    packages=[*find_packages(include=["hfquant*"]), "hfquant.recipes.built_in", "hfquant.report.templates"],
    package_dir={"hfquant.recipes.built_in": "recipes", "hfquant.report.templates": "model_cards"},
    package_data={
        "hfquant": ["py.typed"],
        "hfquant.data.built_in": ["*.txt"],
        "hfquant.recipes.built_in": ["*.yaml"],
        "hfquant.report.templates": ["*.jinja"],
    },
    ext_modules=[
        Extension(
            "hfquant.kernels.cpu.libhfquant",
            sources=sorted(map(str, KERNELS.rglob("*.c"))),
            depends=sorted(map(str, KERNELS.rglob("*.h"))),
            extra_compile_args=[*FLAGS, "-fvisibility=hidden", "-pthread", "-g0"],
            extra_link_args=["-pthread", "-lm"],
            optional="CIBUILDWHEEL" not in os.environ,  # a released wheel must not lack it
            py_limited_api=True,  # it is loaded by ctypes, so one wheel serves every Python
        )
    ],
    cmdclass={"build_ext": BuildLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
