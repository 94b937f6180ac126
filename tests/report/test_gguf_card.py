"""The card of a result with several GGUF files, from made-up measurements."""

import re

import pytest
import yaml
from hub_rules import card_errors
from markdown_it import MarkdownIt

from hfquant.checkpoint.manifest import Provenance
from hfquant.cli.terminal import print_report
from hfquant.report import variants
from hfquant.report.card import for_repo, render, write_card
from hfquant.report.card_edits import merge_card
from hfquant.report.results import Layer, Measurements, Packaging, Report, Variant
from hfquant.targets.gguf.file.contents import Contents
from hfquant.targets.gguf.file.header import Header
from hfquant.targets.gguf.runtime.usage import gguf_usage
from hfquant.targets.gguf.target import PACKAGING

MEGABYTES = {"F16": 270, "Q8_0": 145, "Q4_K_M": 105, "Q2_K": 88}


def report_of(figure, values, **settings):
    found = [
        Variant(
            name=name,
            label=name,
            file=f"m-{name}.gguf",
            bytes=size * 10**6,
            layers=[Layer(name="output.weight", format=name, weights=135 * 10**6, bytes=size * 10**6, error=0.01)],
            measurements=value and Measurements(versions={}, data="a text", fidelity={figure: value}),
        )
        for (name, size), value in zip(MEGABYTES.items(), values, strict=True)
    ]
    known = {"name": "m", "source": Provenance(id="them/m"), "recipe": {}, "exported": "gguf", "variants": found}
    known["packaging"] = PACKAGING
    sizes = {"source_bytes": 269 * 10**6, "weight_bytes": found[0].bytes, "measurements": found[0].measurements}
    return Report(
        **known
        | sizes
        | {"usage": gguf_usage(found[2], Contents("llama", Header("llama").metadata, []), True)}
        | settings
    )


@pytest.mark.parametrize(
    ("figure", "values", "require", "chosen", "reason"),
    [
        ("kl", (1e-5, 0.002, 0.03, 0.2), [], "Q4_K_M", "smallest file with a KL divergence of at most 0.05"),
        ("kl", (1e-5, 0.002, 0.03, 0.2), ["kl<=0.01"], "Q8_0", "smallest file that meets the requirements"),
        ("kl", (1e-5, 0.002, 0.07, 0.2), ["megabytes<120"], "Q4_K_M", "closest to the source"),
        ("cosine", (1.0, 0.9999, 0.99, 0.9), [], "Q8_0", "smallest file with a cosine of at least 0.995"),
        ("cosine", (0.99, 0.98, 0.97, 0.9), [], "F16", "closest to the source"),
        ("kl", (None,) * 4, [], "Q8_0", "largest quantized file"),
    ],
)
def test_the_card_recommends_a_file_and_states_the_rule(figure, values, require, chosen, reason):
    report = report_of(figure, values, require=require)
    assert variants.recommend(report).variant.name == chosen
    assert re.search(rf"\*\*{chosen} is recommended\*\*, because .*{reason}", render(report))


def test_every_file_is_held_to_every_requirement():
    report = report_of("kl", (1e-5, 0.002, 0.03, 0.2), require=["kl<=0.1", "megabytes<200"])
    assert list(map(str, report.misses)) == ["megabytes<200 (measured 270 for F16)", "kl<=0.1 (measured 0.2 for Q2_K)"]


def test_the_table_and_the_plot_show_each_file(tmp_path):
    report = report_of("kl", (1e-5, 0.002, 0.03, 0.2), metadata={"library_name": "transformers", "tags": ["pytorch"]})
    for variant in report.variants:
        (tmp_path / variant.file).touch()
    write_card(report, tmp_path)
    card, plot = ((tmp_path / name).read_text() for name in ("README.md", "hfquant_files.svg"))
    assert "| `m-Q4_K_M.gguf` | 105.0 MB | 6.22 | 0.0300 |" in card and "(hfquant_files.svg)" in card
    assert {"Q4_K_M (recommended)", "105.0 MB", "0.03", "Q2_K", "0.2"} <= set(re.findall(">([^<]+)</text>", plot))
    metadata = yaml.safe_load(card.split("---")[1])
    assert (metadata["library_name"], metadata["tags"]) == ("gguf", ["gguf", "llama.cpp", "hfquant"])
    assert metadata["base_model_relation"] == "quantized" and card_errors(card) == []


def test_kinds_of_text_and_metrics_have_narrow_tables_of_their_own(capsys):
    report = report_of("kl", (1e-5, 0.002, 0.03, 0.2), expect=["perplexity_drop<=3%"])
    for variant in report.variants:
        measured = variant.measurements
        measured.parts = {"code_kl": 2 * measured.fidelity["kl"], "languages_kl": 3 * measured.fidelity["kl"]}
        measured.metrics, measured.intervals = {"perplexity": (10, 10.2)}, {"perplexity_drop": (-0.01, 0.05)}
    card = render(report)
    assert MarkdownIt().enable("table").render(card.partition("## Use it")[0]).count("<table>") == 3
    assert "| File | Size | Bits | KL divergence |\n" in card
    assert "| KL divergence on | Code | Other languages |\n" in card and "`m-Q2_K.gguf` | 0.4000 | 0.6000 |" in card
    assert "| Perplexity | 10.00 | 10.20 | +0.20 (95% interval -0.10 to +0.50) |" in card
    assert card.count("the data is too small to decide") == len(report.variants)
    print_report(report)
    assert re.search(r"Q2_K.gguf +0.4000 +0.6000", capsys.readouterr().out)


def test_the_repos_name_in_the_commands_is_no_edit():
    old, new = (render(report_of("kl", (1e-5, 0.002, kl, 0.2))) for kl in (0.03, 0.04))
    pushed = for_repo(old, "me/m-GGUF")
    assert "\nollama run hf.co/me/m-GGUF:Q4_K_M\nllama-cli -hf me/m-GGUF:Q4_K_M\n" in pushed and "OWNER" not in pushed
    merged = merge_card(pushed + "\nMy own words.\n", for_repo(new, "me/m-GGUF"))
    assert "0.0400" in merged and "0.0300" not in merged and merged.endswith("My own words.\n")


def test_names_and_notes_stay_text():
    awkward = "_a_ <b>b</b> [c](d) | **e** __f__ g_h_i"
    report = report_of("kl", (1e-5, 0.002, 0.03, 0.2), name=awkward, calibration=awkward)
    report.measurements.notes, report.measurements.data = [awkward], awkward
    page = MarkdownIt().enable("table").render(render(report).split("-->")[1])
    assert page.count("_a_ &lt;b&gt;b&lt;/b&gt; [c](d) | **e** __f__ g_h_i") == 4


def test_a_summary_keeps_its_code_spans_and_no_other_markup():
    report = report_of("kl", (1e-5, 0.002, 0.03, 0.2), packaging=Packaging(summary="`a_<b>` is <i>*it*</i>, and ` not"))
    page = MarkdownIt().render(render(report))
    assert "<code>a_&lt;b&gt;</code> is &lt;i&gt;*it*&lt;/i&gt;, and ` not" in page
