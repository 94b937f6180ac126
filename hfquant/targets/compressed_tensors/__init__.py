"""The compressed-tensors layout, which vLLM and transformers load without hfquant."""

from hfquant.targets import About

# The default's codes are copied as they are, and it needs no data.
ABOUT = About("compressed-tensors", default_recipe="cuda-int8-weight-only", exports=True)
