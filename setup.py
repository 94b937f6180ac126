"""What pyproject.toml cannot say: the optional C library, and data folders that live beside the package."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup

KERNELS = Path("hfquant/kernels/cpu")
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []  # Apple's compiler ships without it

setup(
    packages=[*find_packages(include=["hfquant*"]), "hfquant.recipes", "hfquant.model_cards"],
    package_dir={"hfquant.recipes": "recipes", "hfquant.model_cards": "model_cards"},
    package_data={
        "hfquant": ["py.typed"],
        "hfquant.data": ["*.txt"],
        "hfquant.recipes": ["*.yaml"],
        "hfquant.model_cards": ["*.jinja"],
    },
    ext_modules=[
        Extension(
            "hfquant.kernels.cpu.libhfquant",
            sources=sorted(map(str, KERNELS.glob("*.c"))),
            depends=sorted(map(str, KERNELS.glob("*.h"))),
            extra_compile_args=[
                "-O3",
                "-fno-math-errno",
                "-fno-trapping-math",
                "-fno-wrapv",
                "-fvisibility=hidden",
                *OPENMP,
            ],
            extra_link_args=OPENMP,
            optional=True,
            py_limited_api=True,  # it is loaded by ctypes, so one wheel serves every Python
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
