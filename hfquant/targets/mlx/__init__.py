"""MLX's affine format, for mlx-lm, mlx-vlm and LM Studio on a Mac. Writing it needs no MLX.

`config` says whether mlx-lm would run a model rightly, `places` names its tensors, and `tensors` packs them.
"""

from hfquant.targets import About

ABOUT = About("MLX", default_recipe="4bit")
