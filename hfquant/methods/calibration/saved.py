"""Results of calibration that are kept in the Hub's assets cache, so that a later conversion need not repeat it."""

from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import cached_assets_path
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hfquant.common.atomic import replacing
from hfquant.common.progress import log
from hfquant.errors import HfquantError


@dataclass(frozen=True)
class Saved:
    """Tensors and a text, under a key that covers all they depend on. With no key, nothing is kept."""

    kind: str
    key: str | None

    def read(self) -> tuple[dict[str, Tensor], str] | None:
        """None if the file is absent or damaged."""
        if self.key is None:
            return None
        try:
            with safe_open(self._path(), "pt") as file:
                names, text = file.keys(), (file.metadata() or {}).get("text", "")
                return {name: file.get_tensor(name).clone() for name in names}, text
        except (OSError, SafetensorError):
            return None

    def write(self, tensors: dict[str, Tensor], text: str = "") -> None:
        if self.key is None:
            return
        try:
            with replacing(self._path()) as partial:
                save_file(tensors, partial, {"text": text})
        except (OSError, SafetensorError, HfquantError) as error:
            log.warning("The %s data could not be saved for reuse: %s", self.kind, error)

    def _path(self) -> Path:
        return cached_assets_path("hfquant", self.kind) / f"{self.key}.safetensors"
