"""Describes a checkpoint folder from its report, or from its manifest if it has none, as after `save_pretrained`."""

from math import prod
from pathlib import Path

from hfquant.checkpoint.manifest import Manifest
from hfquant.checkpoint.reader import Stored, open_tensors, read_json, weight_files
from hfquant.checkpoint.verify import check_headers
from hfquant.common.progress import log
from hfquant.errors import CheckpointError, InputError, some
from hfquant.report.results import FloatLayer, Layer, Report


def read_manifest(folder: Path) -> Manifest:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} is not a folder that holds a checkpoint. Make one with `hfquant convert`.")
    return Manifest.parse(read_json(folder / "config.json").get("quantization_config"))


def describe_folder(folder: Path, verify: bool = False) -> Report:
    """The folder's report. With `verify`, also checks its files against the hashes that the report records."""
    report = Report.read(folder)
    if report is None or not report.exported:
        manifest, tensors = read_manifest(folder), open_tensors(weight_files(folder))
        check_headers(manifest, tensors)
        if report is None:
            report = describe_manifest(folder.resolve().name, manifest, tensors, 0)
            report.count_weight_bytes(folder)
        report.oldest_loader = manifest.oldest_loader
    if verify:
        verify_files(report, folder)
    return report


def verify_files(report: Report, folder: Path) -> None:
    """Raises if a recorded file is missing or damaged, or if the weights have changed.

    People edit configs and chat templates on purpose, so a changed file that is still text only draws a warning.
    """
    if not report.files:
        log.warning("%s has no recorded hashes, as it was not made by `hfquant convert`, so none were checked.", folder)
        return
    recorded = [name for name in report.files if name != "README.md"]
    if missing := [name for name in recorded if not (folder / name).is_file()]:
        raise CheckpointError(f"{folder} lacks {some(missing)}. Restore that, or convert the model again.")
    others = report.changed(folder, (name for name in recorded if not report.is_weights(name)))
    edited = [name for name in others if _is_intact_text(folder / name)]
    if changed := [*report.changed_weights(folder), *(name for name in others if name not in edited)]:
        raise CheckpointError(
            f"{some(changed)} changed after the card was written, so its figures no longer hold. If the change is "
            f"damage, download or convert the model again. If it is yours, run `hfquant benchmark {folder} "
            "--update-card`."
        )
    if edited:
        log.warning("%s changed after the card was written. Its figures were measured before that.", some(edited))


def _is_intact_text(path: Path) -> bool:
    if path.suffix == ".json":
        try:
            read_json(path, object)
        except CheckpointError:
            return False
    return b"\0" not in path.read_bytes()


def describe_manifest(name: str, manifest: Manifest, tensors: dict[str, Stored], size: int) -> Report:
    """Returns an unmeasured report of a checkpoint, whose weight files take `size` bytes, from its manifest."""
    width = 4 if manifest.source.dtype == "float32" else 2
    shapes = [
        *(encoding.shape for encoding in manifest.weights.values()),
        *(tensors[n].shape for n in manifest.tensors),
    ]
    kept = {name: reason for name, reason in manifest.kept_float.items() if name in tensors}
    return Report(
        name=(manifest.source.id or name).rpartition("/")[2],
        source=manifest.source,
        recipe=manifest.recipe,
        usage='import hfquant\n\nmodel_id = "."\nmodel = hfquant.from_pretrained(model_id)',
        source_bytes=width * sum(map(prod, shapes)),
        weight_bytes=size,
        layers=[
            Layer(name=name, format=encoding.format.label, weights=prod(encoding.shape), bytes=encoding.nbytes)
            for name, encoding in manifest.weights.items()
        ],
        float_layers=[
            FloatLayer(name=name, bytes=tensors[name].nbytes, reason=reason) for name, reason in kept.items()
        ],
        dropped=manifest.dropped,
        unmeasured="the model was saved from Python",
    )
