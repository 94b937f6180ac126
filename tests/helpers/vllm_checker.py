"""Predicts whether vLLM 0.36.0 finds the tensors that it wants in an export. It shares no code with the exporter.

Each family lists the modules that vLLM builds: the name that it looks up in the config, and the file's layers that it
loads into that module.
"""

import json
import re
from typing import NamedTuple

from safetensors.torch import load_file


class Module(NamedTuple):
    kind: str  # "linear", "experts", "head", or "plain" for one that is built without the quantization config
    looked_up: list[str]  # one name, or one for each shard of a fused module
    in_file: list[str]


def module(kind, parent, *leaves, looked_up=None):
    return Module(kind, [f"{looked_up or parent}{leaf}" for leaf in leaves], [f"{parent}{leaf}" for leaf in leaves])


def decoder(root="model.", looked_up=None, head="lm_head", experts=None):
    for i in range(2):
        block, name = f"{root}layers.{i}.", f"{looked_up or root}layers.{i}."
        sets = [("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("self_attn.o_proj",)]
        if experts:
            parent, *leaves = experts
            yield module("experts", f"{block}{parent}.experts.", *(f"{e}.{leaf}" for e in range(4) for leaf in leaves))
            sets.append((f"{parent}.gate",))
        else:
            sets += [("mlp.gate_proj", "mlp.up_proj"), ("mlp.down_proj",)]
        yield from (module("linear", block, *leaves, looked_up=name) for leaves in sets)
    if head:
        yield module("head", "", head)


def encoder(root, looked_up, *plain):
    for i in range(2):
        block, name = f"{root}encoder.layer.{i}.", f"{looked_up}encoder.layer.{i}."
        yield module("linear", f"{block}attention.self.", "query", "key", "value", looked_up=f"{name}attention.output.")
        for leaf in ("attention.output.dense", "intermediate.dense", "output.dense"):
            yield module("linear", block, leaf, looked_up=name)
    yield from (module("plain", "", name) for name in plain)


def listed(name, entries):
    return any(re.match(entry[3:], name) if entry.startswith("re:") else entry == name for entry in entries)


def scheme_wanted(module, config):
    if module.kind == "plain":
        return None
    ignored = {listed(name, config["ignore"]) for name in module.looked_up}
    assert len(ignored) == 1, f"only some shards of {module.looked_up} are ignored"
    if ignored == {True}:
        return None
    groups = config["config_groups"].values()
    by_name = [next((group for group in groups if listed(name, group["targets"])), None) for name in module.looked_up]
    if all(by_name):
        assert all(group == by_name[0] for group in by_name), f"{module.looked_up} differ in scheme"
        return by_name[0]
    return None if module.kind == "head" else next((group for group in groups if "Linear" in group["targets"]), None)


def check(folder, modules):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors = load_file(folder / "model.safetensors")
    for module in modules:
        scheme = scheme_wanted(module, config)
        for layer in module.in_file:
            parts = {key[len(layer) + 1 :]: part for key, part in tensors.items() if key.startswith(f"{layer}.weight")}
            found = {name: str(part.dtype).removeprefix("torch.") for name, part in parts.items()}
            if scheme is None:
                assert found == {"weight": "float32"}, layer
            elif scheme["format"] == "pack-quantized":
                assert found == {"weight_packed": "int32", "weight_scale": "float32", "weight_shape": "int64"}, layer
                (rows, columns), weights = parts["weight_shape"].tolist(), scheme["weights"]
                assert parts["weight_packed"].shape == (rows, columns * weights["num_bits"] // 32), layer
                assert parts["weight_scale"].shape == (rows, columns // weights.get("group_size", columns)), layer
            else:
                codes = {"int": "int8", "float": "float8_e4m3fn"}[scheme["weights"]["type"]]
                assert found == {"weight": codes, "weight_scale": "float32"}, layer
