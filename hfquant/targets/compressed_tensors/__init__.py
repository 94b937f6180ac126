"""The compressed-tensors layout, which vLLM serves without hfquant.

`choice` gives each weight one of the `schemes`, by `vllm_rules`. `layout` names the tensors and writes the config.
"""

from hfquant.targets import About

ABOUT = About("compressed-tensors", default_recipe="cuda-int8-weight-only", exports=True)  # which needs no data
