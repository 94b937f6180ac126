"""The model card, from a report and the template in model_cards/."""

import html
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
from huggingface_hub import EvalResult, ModelCardData

from hfquant.common import text
from hfquant.common.atomic import replacing
from hfquant.common.resources import MODEL_CARDS
from hfquant.common.text_files import read_text
from hfquant.errors import InputError
from hfquant.report import table, variants
from hfquant.report.card_edits import check_card, mark_card, merge_card
from hfquant.report.inherit import MAX_CARD_BYTES
from hfquant.report.inspection import read_manifest
from hfquant.report.results import REPORT_FILE, Layer, Report, digests, visible_names
from hfquant.tasks import Task

CARD_FILE = "README.md"
PLOTS = {"before_and_after": "hfquant_summary.svg", "layers": "hfquant_layers.svg", "variants": "hfquant_files.svg"}
HERE = "."  # the model's id in a card, until a push replaces it with the repo's name
SOME_REPO = "OWNER/REPO"  # stands for the repo's name until a push, in commands that fetch only from the Hub


def write_card(report: Report, folder: Path, written: Iterable[str] | None = None) -> None:
    """Writes the card, its plots and the report, which records the SHA-256 of each file that hfquant wrote.

    In a folder that may also hold a person's files, `written` names hfquant's. Additions to the card are kept.
    """
    from hfquant.report import plots  # matplotlib is slow to import

    if not report.exported:
        report.oldest_loader = read_manifest(folder).oldest_loader
    card = _with_edits(render(report), folder)
    drawn = {}
    if report.variants:
        drawn[PLOTS["variants"]] = plots.plot_variants
    elif report.measurements:
        drawn[PLOTS["before_and_after"]] = plots.plot_before_and_after
    if report.layers and report.layers[0].error is not None:
        drawn[PLOTS["layers"]] = plots.plot_layers
    for name, plot in drawn.items():
        with replacing(folder / name, follow_link=False) as partial:  # a link may lead into the Hub's cache
            plot(report, partial)
    _save_card(card, folder)
    pointers = variants.write_pointers(report, folder)
    present = [name for name in visible_names(folder) if name != REPORT_FILE]
    own = {*(present if written is None else written), *drawn, *pointers, CARD_FILE}
    report.added = [name for name in present if name not in own and name.endswith(".safetensors")]
    report.files = digests(folder, (name for name in present if name in own or name in report.added))
    report.write(folder)


def check_edits(folder: Path) -> None:
    """Raises if the folder's card has edits that a new card could not keep."""
    with _naming(folder):
        check_card(_card_in(folder))


def carry_edits(earlier: Path, folder: Path) -> None:
    """Adds to the new card in `folder` what a person added to the card in `earlier`."""
    if (earlier / CARD_FILE).is_file() and (report := Report.read(folder)):
        _save_card(_with_edits(_card_in(folder), earlier), folder)
        report.files |= digests(folder, [CARD_FILE])
        report.write(folder)


def _with_edits(fresh: str, folder: Path) -> str:
    with _naming(folder):
        return merge_card(_card_in(folder), fresh)


def _card_in(folder: Path) -> str:
    return read_text(folder / CARD_FILE, MAX_CARD_BYTES) if (folder / CARD_FILE).is_file() else ""


def _save_card(card: str, folder: Path) -> None:
    with replacing(folder / CARD_FILE, follow_link=False) as partial:
        partial.write_bytes(card.encode())


@contextmanager
def _naming(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{folder} is left as it is. {error}") from None


def render(report: Report) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(MODEL_CARDS),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "text": _text_with_type_names if report.variants else text.markdown,
        "code": text.code,
        "with_code": _text_with_code,
        "megabytes": table.megabytes,
        "fenced": _fenced,
    }
    template, own = ("variants.md.jinja", _variant_values) if report.variants else ("card.md.jinja", _model_values)
    body = environment.get_template(template).render(
        report=report,
        measured=report.measurements,
        source_id=report.source.id if re.fullmatch(r"[\w.-]+(/[\w.-]+)?", report.source.id or "") else None,
        command=shlex.join(report.command),
        plots=PLOTS,
        **own(report),
    )
    return mark_card(_metadata(report).to_yaml(), body)


def _model_values(report: Report) -> dict[str, Any]:
    return {
        "verdict": table.verdict(report),
        "rows": table.rows(report),
        "coverage_notes": table.coverage_notes(report),
        "idle_layers": table.idle_layers(report),
        "float_rows": table.float_rows(report),
        "figure_of": table.figure_of,
        "formats": _by_format(report.layers),
    }


def _variant_values(report: Report) -> dict[str, Any]:
    return {
        "verdict": variants.verdict(report),
        "variants": variants,
        "table": variants.table(report),
        "recommended": variants.recommend(report),
        "formats": {variant.name: _by_format(variant.layers) for variant in variants.by_size(report)},
    }


def _by_format(layers: list[Layer]) -> dict[str, list[Layer]]:
    formats = defaultdict(list)
    for layer in layers:
        formats[layer.format].append(layer)
    return formats


def _text_with_type_names(content: object) -> str:
    """Escapes text for Markdown, but leaves Q4_K_M legible: between letters or digits, `_` is never markup."""
    return re.sub(r"(?<=[A-Za-z0-9])&#95;(?=[A-Za-z0-9])", "_", text.markdown(content))


def _text_with_code(content: str) -> str:
    """Escapes text for Markdown, but keeps its `code spans`."""
    return re.sub("&#96;(.+?)&#96;", lambda span: text.code(html.unescape(span[1])), text.markdown(content))


def _fenced(content: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{fence}{language}\n{text.printable(content)}\n{fence}"


def _metadata(report: Report) -> ModelCardData:
    data: dict[str, Any] = dict(report.metadata)
    tags = data.pop("tags", [])
    own = [report.exported] if report.exported else ["hfquant", str(report.recipe.get("method"))]
    data["tags"] = [*([tags] if isinstance(tags, str) else tags), *own]
    packaging = report.packaging
    data["tags"] = [*(tag for tag in data["tags"] if tag not in packaging.dropped_tags), *packaging.tags]
    if packaging.library:
        data["library_name"] = packaging.library
    elif data.get("library_name") != "sentence-transformers":
        data["library_name"] = "transformers"
    if report.source.id:
        data |= {"base_model": report.source.id, "base_model_relation": "quantized"}
    measured = report.measurements
    if measured and measured.metrics and not report.variants[1:]:  # a result in model-index is of the whole repo
        kind, dataset = str(data.get("pipeline_tag", "other")), " ".join(text.printable(measured.data).split())
        slug = dataset_type(dataset.partition(" from ")[2] or dataset.partition(" of ")[2])
        results = [
            EvalResult(kind, slug, dataset, name, round(after, 5)) for name, (_, after) in measured.metrics.items()
        ]
        data |= {"eval_results": results, "model_name": f"{report.name}-{report.recipe.get('name')}"}
    return ModelCardData(**data)


def dataset_type(name: str) -> str:
    """`name` in the shape of a dataset id, as the Hub requires of `dataset.type`: ASCII, with at most one slash."""
    plain = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
    if re.fullmatch(r"[\w-]+/[\w.-]+", plain):
        return plain
    return re.sub(r"[^\w.]+", "-", plain).strip("-.") or "custom"


def usage_snippet(task: Task, loader: str | None, trust_remote_code: bool) -> str:
    """The card's Python example. For an export, `loader` names the transformers class that loads it without hfquant."""
    imports, statements = task.usage()
    if not any(statement.startswith("model =") for statement in statements):
        statements = [f"model = {loader or 'hfquant'}.from_pretrained(model_id)", *statements]
        imports = [*imports, f"from transformers import {loader}"] if loader else imports
    if trust_remote_code:
        statements = [re.sub(r"\(model_id(?=[,)])", "(model_id, trust_remote_code=True", line) for line in statements]
    return "\n".join([*([] if loader else ["import hfquant"]), *imports, "", f'model_id = "{HERE}"', *statements])


def for_repo(card: str, repo: str) -> str:
    """The card with the repo's name in its snippets. Nothing else changes, so edits made by hand are kept."""
    card = re.sub(r'(?m)^model_id = "\."', f'model_id = "{repo}"', card)
    card = re.sub(r'(?m)^const modelId = "\./"', f'const modelId = "{repo}"', card)
    card = card.replace(f"{SOME_REPO}:", f"{repo}:")  # as in OWNER/REPO:Q4_K_M
    return re.sub(r"(?m)^(hfquant benchmark|vllm serve|mlx_\w+\.\w+ --model) \.(?= |\r?$)", rf"\1 {repo}", card)
