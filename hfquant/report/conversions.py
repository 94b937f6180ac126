"""Makes one report of GGUF files that come from several conversions of one source.

Each file keeps its own measurements, and in its `origin` its own settings and requirements. The result does not depend
on the order in which the files were added, so pushing either folder again changes nothing.
"""

from pathlib import Path

import yaml

from hfquant.common.progress import log
from hfquant.errors import some
from hfquant.report.card import CARD_FILE, PLOTS, SOME_REPO, render
from hfquant.report.results import RECIPE_FILE, REPORT_FILE, Origin, Report, Variant, digests, files_of
from hfquant.report.succession import AUTO
from hfquant.report.variants import recommend, write_pointers


def with_earlier_files(new: Report, earlier: Report, kept: list[Variant]) -> Report:
    """Returns one report for the files of `new` and the `kept` variants of `earlier`."""
    log.info("Keeping %s, which the card also lists", some(variant.file for variant in kept))
    variants = [*_with_origins(earlier, kept), *_with_origins(new, new.variants)]
    return _listing(new, variants, {name: earlier.files[name] for name in files_of(kept)} | new.files)


def without_deleted_misses(report: Report, folder: Path) -> Report:
    """Returns the report without the files that missed a requirement and were deleted, so the rest can be pushed."""
    gone = {v.file for v in report.variants if report.of(v).misses and not (folder / v.file).exists()}
    left = [variant for variant in report.variants if variant.file not in gone]
    if not (gone and left):
        return report
    unused = set(files_of(report.variants)) - set(files_of(left))
    files = {name: digest for name, digest in report.files.items() if name not in unused}
    return _listing(report, _with_origins(report, left), files)


def write_summary(report: Report, folder: Path) -> list[str]:
    """Writes the files that describe all the GGUF files together, and returns their names. No GGUF file is read."""
    from hfquant.report import plots  # matplotlib is slow to import

    plots.plot_variants(report, folder / PLOTS["variants"])
    (folder / RECIPE_FILE).write_bytes(yaml.safe_dump(report.recipe, sort_keys=False).encode())
    (folder / CARD_FILE).write_bytes(render(report).encode())
    names = [PLOTS["variants"], RECIPE_FILE, CARD_FILE, *write_pointers(report, folder)]
    report.files = dict(sorted((report.files | digests(folder, names)).items()))
    report.write(folder)
    return [*names, REPORT_FILE]


def _with_origins(report: Report, variants: list[Variant]) -> list[Variant]:
    origin = Origin(**report.model_dump(include=set(Origin.model_fields)))
    return [variant.model_copy(update={"origin": variant.origin or origin}) for variant in variants]


def _listing(report: Report, variants: list[Variant], files: dict[str, str]) -> Report:
    """Returns `report` with these variants and files, and with the settings and figures of the recommended variant."""
    variants = sorted(variants, key=lambda variant: (-variant.bytes, variant.name))
    whole = report.model_copy(update={"variants": variants, "files": files})
    before, lead = recommend(report).variant, recommend(whole).variant
    assert lead.origin is not None
    types = [variant.name for variant in variants if variant.name != AUTO] or [AUTO]  # no recipe may mix the two
    usage = report.usage.replace(before.file, lead.file)
    return whole.model_copy(
        update={
            **dict(lead.origin),
            "recipe": lead.origin.recipe
            | {"name": str(report.exported).upper() if types[1:] else types[0], "types": types},
            "caveats": list(dict.fromkeys(caveat for part in whole.parts for caveat in part.caveats)),
            "usage": usage.replace(f"{SOME_REPO}:{before.label}", f"{SOME_REPO}:{lead.label}"),
            "weight_bytes": lead.bytes,
            "measurements": lead.measurements,
        }
    )
