"""hfquant's own checkpoint: safetensors and a manifest, which transformers loads once hfquant is imported."""

from hfquant.targets import About

ABOUT = About("hfquant", default_recipe="int8-dynamic")
