"""The type of every tensor in one GGUF file, which fixes the file's size before any weight is read."""

from dataclasses import dataclass
from math import prod
from weakref import WeakKeyDictionary

from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFValue, GGUFValueType, Keys, LlamaFileType

from hfquant.formats.ggml import GGML_FORMATS
from hfquant.report.results import Layer
from hfquant.targets.gguf.file.contents import Contents
from hfquant.targets.gguf.file.mixes import types_of
from hfquant.targets.gguf.file.reader import tensor_bytes
from hfquant.targets.gguf.file.writer import data_bytes, header_bytes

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
        return self.layout.metadata | {
            Keys.General.FILE_TYPE: GGUFValue(int(LlamaFileType[f"MOSTLY_{self.label}"]), GGUFValueType.UINT32),
            Keys.General.QUANTIZATION_VERSION: GGUFValue(GGML_QUANT_VERSION, GGUFValueType.UINT32),
        }

    @property
    def slots(self) -> dict[str, tuple[tuple[int, ...], GGMLQuantizationType]]:
        return {t.name: (t.shape, GGMLQuantizationType[self.types[t.name]]) for t in self.layout.tensors}

    @property
    def nbytes(self) -> int:
        if self.layout not in _header_sizes:
            _header_sizes[self.layout] = header_bytes(self.metadata, self.slots)
        return _header_sizes[self.layout] + data_bytes(self.slots)

    @property
    def needs_data(self) -> bool:
        return not GGML_FORMATS.keys().isdisjoint(self.types.values())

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


def plan_mix(layout: Contents, mix: str) -> FilePlan:
    """The plan of a named mix, such as Q4_K_M.

    A weight is rounded once, so the tensors that are cut from one all take the widest of their types.
    """
    types, widest = types_of(layout, mix), dict[str | None, str]()
    quantized = [tensor for tensor in layout.tensors if types[tensor.name] in GGML_FORMATS]
    for tensor in sorted(quantized, key=lambda tensor: tensor_bytes((256,), types[tensor.name])):
        widest[tensor.source] = types[tensor.name]
    return FilePlan(mix, mix, layout, types | {tensor.name: widest[tensor.source] for tensor in quantized})
