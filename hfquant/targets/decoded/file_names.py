"""Gives tensors the names and layouts of their architecture's published files, which other runtimes expect.

transformers renames, fuses and stacks many tensors as it loads them, and a checkpoint holds the results.
"""

import re
from collections import defaultdict
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from hfquant.checkpoint.reader import Stored
from hfquant.loader.internals import file_names
from hfquant.loader.naming import under_model_names

# Published files have `vision_model.` under these towers, and vLLM needs it. transformers strips it on loading, and
# puts it back only on a model that it loaded itself.
TOWERS = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")


def published(skeleton: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts tensors from the model's names and layouts to the file's."""
    for tower, module in skeleton.named_modules():
        if tower and type(module).__name__ in TOWERS and not tower.endswith("vision_model"):
            start = re.compile(rf"^{re.escape(tower)}\.(?!vision_model\.)")
            tensors = {start.sub(f"{tower}.vision_model.", name): tensor for name, tensor in tensors.items()}
    return file_names(skeleton, tensors)


def renamings(skeleton: PreTrainedModel, tensors: dict[str, Stored]) -> dict[str, str]:
    """The file's name for each tensor that is stored as it is. One that is split, fused or permuted has no entry."""
    on_meta = {name: tensor.on_meta() for name, tensor in tensors.items()}
    names = {id(tensor): name for name, tensor in on_meta.items()}
    return {names[id(tensor)]: key for key, tensor in published(skeleton, on_meta).items() if id(tensor) in names}


def under_file_names(skeleton: PreTrainedModel, tensors: dict[str, Stored], caveats: list[str]) -> dict[str, Stored]:
    """The tensors as a file holds them. No values are read yet, and later at most one block's are held at a time.

    If they must keep the model's names, a sentence for the card is added to `caveats`.
    """
    renamed = renamings(skeleton, tensors)
    named = {key: tensors[name] for name, key in renamed.items()}
    blocks: dict[str, dict[str, Stored]] = defaultdict(dict)  # a conversion never reaches outside its numbered block
    for name, tensor in tensors.items():
        if name not in renamed:
            blocks[block[0] if (block := re.match(r".*\.\d+\.", name)) else ""][name] = tensor

    def read(block: str, key: str, rows: slice) -> Tensor:
        if block not in latest:
            latest.clear()
            latest[block] = published(skeleton, {name: tensor.load() for name, tensor in blocks[block].items()})
        return Stored.of(latest[block][key]).read(rows)

    latest: dict[str, dict[str, Tensor]] = {}
    for block_name, inputs in blocks.items():
        for key, result in published(skeleton, {name: tensor.on_meta() for name, tensor in inputs.items()}).items():
            named[key] = Stored(tuple(result.shape), result.dtype, partial(read, block_name, key))

    # transformers' rules are patterns, and a few do not run backwards. It would load such a file with random weights.
    read_back = under_model_names(skeleton, named)
    for name in tensors.keys() & skeleton.state_dict().keys():
        if name not in read_back or read_back[name].shape != tensors[name].shape:
            caveats.append(
                "The tensors keep the names that transformers gives them in memory, since it cannot read this "
                "architecture's published names back. Other runtimes, such as vLLM, may not load them."
            )
            return tensors
    return named
