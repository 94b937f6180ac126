"""The manifest, `quantization_config` in config.json: what was done to each weight. docs/format.md specifies it."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat, ValidationError

from hfquant import __version__
from hfquant.errors import CheckpointError, describe_invalid
from hfquant.formats import Slot
from hfquant.layers.geometry import Encoding, part_name

FORMAT_VERSION = 1
# The first release that loads each format. Only the later builds of 0.1.0 load the trellis.
FIRST_LOADED_BY = {
    **dict.fromkeys(("int8", "int8-static", "int4", "pq", "pq-plain", "row-int8", "fp8", "int4-uniform"), "0.1.0"),
    **dict.fromkeys(("trellis", "pq-additive"), "0.2.0"),
}


class Provenance(BaseModel):
    """Where the float model came from. A local folder has no id, since its path means nothing to others."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str | None = None
    commit: str | None = None
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    private: bool = False
    gated: bool = False


class Activation(BaseModel):
    """The largest magnitude of one layer's output during calibration. Only the HPVM export reads it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    layer: str
    kind: str  # the layer's class, or "input" for the network's own
    peak: FiniteFloat


class Manifest(BaseModel):
    """The full record of a checkpoint's contents. It is all that the loader needs to rebuild the quantized layers."""

    model_config = ConfigDict(extra="forbid")

    quant_method: Literal["hfquant"] = "hfquant"
    format_version: Literal[1] = 1
    hfquant_version: str = __version__
    source: Provenance = Provenance()
    recipe: dict[str, Any] = {}  # a record of intent, never read by the loader
    weights: dict[str, Encoding]
    tensors: list[str]  # every other tensor in the files
    folded: dict[str, str] = {}  # convolution -> the batch norm folded into it
    kept_float: dict[str, str] = {}  # matrix -> why it was not quantized
    dropped: list[str] = []  # the source's obsolete buffers, which were not copied
    activations: list[Activation] = []
    embedding_ranges: tuple[list[FiniteFloat], list[FiniteFloat]] | None = None  # each dimension's low and high

    @classmethod
    def parse(cls, data: Any) -> "Manifest":
        if not isinstance(data, dict) or data.get("quant_method") != "hfquant":
            raise CheckpointError("This is not an hfquant checkpoint: its config has no hfquant quantization_config.")
        version = data.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise CheckpointError(
                f"This checkpoint has format version {version}, and hfquant {__version__} reads up to "
                f"{FORMAT_VERSION}. Upgrade hfquant."
            )
        if version is None:
            raise CheckpointError("The checkpoint's quantization_config is damaged: it has no format_version.")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise CheckpointError(
                f"The checkpoint's quantization_config is damaged, or from a later hfquant: {describe_invalid(error)}"
            ) from None

    @property
    def oldest_loader(self) -> str:
        """The first release of hfquant that loads this checkpoint whole, which its card asks for."""
        needed = {FIRST_LOADED_BY.get(encoding.format.name, __version__) for encoding in self.weights.values()}
        if any(f"{norm}.weight" in self.tensors for norm in self.folded.values()):
            needed.add("0.2.0")  # 0.1.0 has no place for the weight and bias of a folded batch norm
        return max(needed, key=lambda version: tuple(map(int, version.split("."))), default="0.1.0")

    def dump(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def slots(self) -> dict[str, Slot]:
        """The parts of every quantized weight, by their names in the files."""
        return {
            part_name(name, part): slot
            for name, encoding in self.weights.items()
            for part, slot in encoding.layout.items()
        }
