"""Gives a BERT reranker its token types in llama.cpp, which takes every token for one of the first text.

Without them, ms-marco-MiniLM's scores correlate with its own at about 0.8. So the file gets one more block, before the
others, which adds the second type's embedding to the tokens after the query. It works in the three directions in which
the embeddings vary least, and those lose their own values:

- `position` holds each token's index, and `marker` is one for END_OF_QUERY and zero for all others.
- A layer norm is linear around a point far from the origin. So the first two norms see their inputs shifted far along
  `far`, and return them unchanged. The block's last norm is the source's norm of the embeddings.
- One head scores key j for query i by (i - 1/2) * marker[j] - j. The best key is END_OF_QUERY if i comes after it,
  and otherwise the first token. A key's value is its marker, and the head's output is the two types' difference.
- Two neurons of the MLP, kept where GELU is the identity, take `position` and `marker` out again.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from gguf import Keys, TokenType
from torch import Tensor

from hfquant.checkpoint.reader import Stored
from hfquant.targets.gguf.file.contents import Contents, FileTensor, setting

END_OF_QUERY = "[END_OF_QUERY]"  # a new token, with [SEP]'s embedding and the marker
# In units of the embeddings' RMS. Rounding the table to Q8_0 adds about 0.006 to each direction.
POSITION_STEP, MARKER_SIZE, FAR = 0.125, 64.0, 2.0**15
SHARPNESS = 32.0  # the difference in attention's logits from one position to the next
LINEAR_FROM = 8.0  # GELU's input, beyond which it returns that input to float32's precision
TABLES = ("token_embd.weight", "position_embd.weight", "token_types.weight")
EMBEDDING_NORM = ("token_embd_norm.weight", "token_embd_norm.bias")


def with_segment_block(layout: Contents, separator: int) -> Contents:
    """Returns a BERT's layout with that block, and with END_OF_QUERY after its last token."""
    own = {tensor.name: tensor for tensor in layout.tensors}
    heads, made = setting(layout.metadata, Keys.Attention.HEAD_COUNT), dict[str, Tensor]()

    def values(name: str, stored: Mapping[str, Stored]) -> Tensor:
        if not made:
            made.update(_weights(lambda name: own[name].read(stored), separator, heads))
        return made[name] if name in made else torch.zeros(own[name].shape)

    def computed(tensor: FileTensor) -> FileTensor:
        shape = (tensor.shape[0] + (tensor.name == TABLES[0]), *tensor.shape[1:])
        fixed_type = None if tensor.float32 else "Q8_0" if tensor.name == TABLES[0] else "F16"
        return FileTensor(
            tensor.name,
            shape,
            None,
            compute=partial(values, tensor.name),
            float32=tensor.float32,
            fixed_type=fixed_type,
        )

    def one_later(tensor: FileTensor) -> FileTensor:
        return replace(tensor, name=re.sub(r"(?<=^blk\.)\d+", lambda number: str(int(number[0]) + 1), tensor.name))

    is_changed = (*TABLES, *EMBEDDING_NORM).__contains__
    tensors = [computed(t) for t in layout.tensors if is_changed(t.name) or t.name.startswith("blk.0.")]
    tensors += [one_later(tensor) for tensor in layout.tensors if not is_changed(tensor.name)]
    metadata = dict(layout.metadata)
    for key, more in (
        (Keys.LLM.BLOCK_COUNT.format(arch=layout.architecture), 1),
        (Keys.Tokenizer.LIST, [END_OF_QUERY]),
        (Keys.Tokenizer.TOKEN_TYPE, [int(TokenType.CONTROL)]),
    ):
        metadata[key] = replace(metadata[key], value=metadata[key].value + more)
    caveat = (
        "llama.cpp has no token types, so the file has one more block than the source, which tells the document from "
        "the query. It needs the file's own rerank template, which llama-server's /v1/rerank applies."
    )
    return replace(layout, metadata=metadata, tensors=tensors, caveats=[*layout.caveats, caveat])


def _weights(read: Callable[[str], Tensor], separator: int, heads: int) -> dict[str, Tensor]:
    """Returns the changed tables and norms, and the new block's tensors apart from those that are all zero."""
    tokens, positions, types = (
        table - table.mean(1, keepdim=True) for table in (read(name).double() for name in TABLES)
    )
    width, unit = tokens.shape[1], float((tokens.square().mean() + positions.square().mean()).sqrt())
    tokens, positions, types = tokens / unit, (positions + types[0]) / unit, (types[1] - types[0]) / unit
    # A layer norm removes the direction of all ones. Adding a large variance to it keeps it from being chosen.
    spread = tokens.T @ tokens / len(tokens) + positions.T @ positions / len(positions) + 1
    spare = torch.linalg.eigh(spread).eigenvectors[:, :3]
    far, position, marker = spare.T
    tokens, positions, second_type = (x - x @ spare @ spare.T for x in (tokens, positions, types))
    positions += POSITION_STEP * torch.arange(len(positions))[:, None] * position
    shift, index, is_marker = FAR * far, position / POSITION_STEP, marker / MARKER_SIZE

    def first_rows(name: str, *rows: Tensor | float) -> Tensor:
        values = torch.zeros_like(read(f"blk.0.{name}"), dtype=torch.float64)
        for number, row in enumerate(rows):
            values[number] = row
        return values

    gain = (SHARPNESS * (width // heads) ** 0.5) ** 0.5  # shared by queries and keys, so that both fit float16
    unchanged = {"weight": torch.full((width,), FAR / width**0.5), "bias": -shift}
    removed = torch.stack([position, marker])
    down = torch.zeros_like(read("blk.0.ffn_down.weight"), dtype=torch.float64)
    down[:, :2] = -removed.T
    block = {
        "attn_q.weight": first_rows("attn_q.weight", gain * index),
        "attn_q.bias": first_rows("attn_q.bias", -gain / 2, gain),
        "attn_k.weight": first_rows("attn_k.weight", gain * is_marker, -gain * index),
        "attn_v.weight": first_rows("attn_v.weight", is_marker),
        "attn_output.weight": first_rows("attn_output.weight", second_type).T,
        "attn_output.bias": shift,
        "ffn_up.weight": first_rows("ffn_up.weight", *removed),
        "ffn_up.bias": first_rows("ffn_up.bias", LINEAR_FROM, LINEAR_FROM),
        "ffn_down.weight": down,
        "ffn_down.bias": LINEAR_FROM * removed.sum(0),
        **{f"attn_output_norm.{part}": values for part, values in unchanged.items()},
        **{f"layer_output_norm.{part}": read(f"token_embd_norm.{part}") for part in unchanged},
    }
    return {
        TABLES[0]: torch.cat([tokens, (tokens[separator] + MARKER_SIZE * marker)[None]]),
        TABLES[1]: positions,
        TABLES[2]: shift.expand_as(read(TABLES[2])),
        **{f"token_embd_norm.{part}": values for part, values in unchanged.items()},
        **{f"blk.0.{name}": values for name, values in block.items()},
    }
