"""Measures MLX files by their decoded weights. MLX leaves activations in float, so those are all that differs."""

from pathlib import Path

from hfquant.checkpoint.reader import Stored, open_tensors, weight_files
from hfquant.targets.decoded.runtime import DecodedWeights
from hfquant.targets.mlx.config import Port
from hfquant.targets.mlx.places import places_of


class DecodedMlx(DecodedWeights):
    name = "PyTorch, with the weights decoded"
    no_speed = "these files are for MLX on a Mac"

    def read(self, folder: Path) -> dict[str, Stored]:
        files, weights = open_tensors(weight_files(folder)), self.source.float_weights
        places = places_of(weights, Port.of(weights.model)).items()
        return {name: own for name, place in places if (own := place.read(files, weights.tensors[name].shape))}


RUNTIME = DecodedMlx
