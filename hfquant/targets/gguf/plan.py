"""The type of every tensor in one GGUF file, which fixes the file's size before any weight is read."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from weakref import WeakKeyDictionary

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValue, GGUFValueType, Keys, LlamaFileType

from hfquant.formats.ggml import GGML_FORMATS
from hfquant.report.results import Layer
from hfquant.targets.gguf.file.contents import Contents, Metadata
from hfquant.targets.gguf.file.mixes import types_of
from hfquant.targets.gguf.file.reader import tensor_bytes
from hfquant.targets.gguf.file.shards import split
from hfquant.targets.gguf.file.writer import Slots, data_bytes, header_bytes

# Packing a large vocabulary takes a second, and a search asks for the sizes of many plans of one layout.
_header_sizes: WeakKeyDictionary[Contents, int] = WeakKeyDictionary()


@dataclass(frozen=True)
class FilePlan:
    name: str  # a mix, such as Q4_K_M, or auto
    label: str  # the mix that the file is named after
    layout: Contents
    types: dict[str, str]  # by the tensor's name in the file

    @property
    def metadata(self) -> dict[str, GGUFValue]:
        file_type = LlamaFileType[f"MOSTLY_{self.label.replace('MXFP4', 'MXFP4_MOE')}"]
        return self.layout.metadata | {
            Keys.General.FILE_TYPE: GGUFValue(int(file_type), GGUFValueType.UINT32),
            Keys.General.QUANTIZATION_VERSION: GGUFValue(GGML_QUANT_VERSION, GGUFValueType.UINT32),
        }

    @property
    def slots(self) -> dict[str, tuple[tuple[int, ...], GGMLQuantizationType]]:
        return {t.name: (t.shape, GGMLQuantizationType[self.types[t.name]]) for t in self.layout.tensors}

    @cached_property
    def shards(self) -> list[tuple[Metadata, Slots]]:
        """The metadata and the tensors of each file that the model is stored in."""
        if self.layout not in _header_sizes:
            _header_sizes[self.layout] = header_bytes(self.metadata, self.slots)
        return split(self.metadata, self.slots, _header_sizes[self.layout])

    @property
    def projector(self) -> "FilePlan | None":
        return plan_mix(self.layout.projector, "F16") if self.layout.projector else None

    @property
    def nbytes(self) -> int:
        """The size of all that a user downloads: the shards, and the mmproj file."""
        is_split = len(self.shards) > 1
        headers = sum(header_bytes(*shard) for shard in self.shards) if is_split else _header_sizes[self.layout]
        return headers + data_bytes(self.slots) + (self.projector.nbytes if self.projector else 0)

    @property
    def bits(self) -> float:
        """The mean over the weights of all matrices."""
        return _mean_bits(self.layers())

    @property
    def layer_bits(self) -> float:
        """The mean without the embedding tables, which pass no errors on from one layer to another."""
        return _mean_bits([layer for layer in self.layers() if "token_embd" not in layer.name] or self.layers())

    @property
    def needs_data(self) -> bool:
        return any(self.types[tensor.name] in GGML_FORMATS for tensor in self.layout.tensors if not tensor.fixed_type)

    @property
    def uses_gptq(self) -> bool:
        """Whether the codes are chosen with GPTQ.

        At 8 bits most of the error is in llama.cpp's activations, so GPTQ would not repay its time.
        """
        return self.needs_data and self.name != "Q8_0"

    def layers(self) -> list[Layer]:
        """The matrices that are not left in float32."""
        return [
            Layer(name=t.name, format=type, weights=prod(t.shape), bytes=tensor_bytes(t.shape, type))
            for t in self.layout.tensors
            if (type := self.types[t.name]) != "F32"
        ]


def _mean_bits(layers: list[Layer]) -> float:
    return 8 * sum(layer.bytes for layer in layers) / sum(layer.weights for layer in layers)


def plan_mix(layout: Contents, mix: str) -> FilePlan:
    """The plan of a named mix, such as Q4_K_M.

    A weight is rounded once, so the tensors that are cut from one all take the widest of their types.
    """
    types, widest = types_of(layout, mix), dict[str | None, str]()
    quantized = [tensor for tensor in layout.tensors if types[tensor.name] in GGML_FORMATS and tensor.source]
    for tensor in sorted(quantized, key=lambda tensor: tensor_bytes((256,), types[tensor.name])):
        widest[tensor.source] = types[tensor.name]
    return FilePlan(mix, mix, layout, types | {tensor.name: widest[tensor.source] for tensor in quantized})
