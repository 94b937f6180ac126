"""A language model's card: the probe's kinds of text, and a chat model's snippet and examples."""

import re
from pathlib import Path

import gguf_models
import pytest
import tiny
import torch

import hfquant
from hfquant.data import Reader, built_in
from hfquant.data.built_in import KINDS, built_in_passages, built_in_text
from hfquant.report.results import Report
from hfquant.tasks import task_for
from hfquant.tasks.language.causal import PROMPTS, QUESTIONS
from hfquant.tasks.language.probe import TOKENS_PER_KIND

KIND_FIGURES = {f"{kind}_kl" for kind in KINDS}
OWN_TEXT = ["the people of the town found water in the first year"] * 9


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    """Its tokenizer has a chat template, adds BOS, and spells most text in bytes."""
    folder = tmp_path_factory.mktemp("chat")
    gguf_models.save(folder, "llama")
    return folder


def probe_of(folder):
    task = task_for(gguf_models.build("llama"), folder)
    batches = task.batches(built_in_text("probe"), None)
    return {kind: [b.arguments["input_ids"][0].tolist() for b in batches if b.part == kind] for kind in KINDS}


def test_the_probe_shares_no_phrase_with_what_models_calibrate_on():
    def phrases(text, length=40):
        text = " ".join(text.replace("\\n", " ").casefold().split())
        return {text[start : start + length] for start in range(len(text) - length)}

    folder = Path(built_in.__file__).parent
    seen = phrases(" ".join((folder / name).read_text("utf-8") for name in ("calibration.txt", "openings.txt")))
    for kind, passages in built_in_passages().items():
        assert len(passages) >= 4 and sum(len(passage.value) for passage in passages) > 4000
        assert all(bool(passage.turns) == (kind == "chat") for passage in passages)
        assert not seen & phrases(" ".join(passage.value for passage in passages))


def test_each_passage_has_an_equal_share_and_chats_go_through_the_template(chat_model, copy_of):
    tokenizer, probe = gguf_models.tokenizer("llama-bpe"), probe_of(chat_model)
    for rows in probe.values():
        assert {len(row) for row in rows} == {1 + TOKENS_PER_KIND // len(rows)}
        assert all(row[0] == tokenizer.bos_token_id and row.count(row[0]) == 1 for row in rows)
    assert all(tokenizer.decode(row[1:]).startswith("<|im_start|>system\nYou") for row in probe["chat"])

    template = copy_of(chat_model) / "chat_template.jinja"
    template.write_text("{{ bos_token }}" + gguf_models.CHAT_TEMPLATE)
    assert probe_of(template.parent) == probe
    template.unlink()
    assert all(tokenizer.decode(row[1:]).startswith("System: You") for row in probe_of(template.parent)["chat"])


@torch.no_grad()
def test_each_kinds_kl_equals_an_independent_calculation(chat_model, run):
    done = run("convert", chat_model, "--recipe", "int4-rounded", "-o", "out", "--require", "code_kl<9", "--json")
    models, divergences = (gguf_models.build("llama"), hfquant.from_pretrained("out")), {}
    for kind, rows in probe_of(chat_model).items():
        was, now = (model(torch.tensor(rows)).logits[:, :-1].double().log_softmax(-1) for model in models)
        divergences[f"{kind}_kl"] = float((was.exp() * (was - now)).sum(-1).mean())
    figures = done.json["figures"]
    assert {name: figures[name] for name in KIND_FIGURES} == pytest.approx(divergences, rel=0.01)
    assert figures["kl"] == pytest.approx(sum(figures[name] for name in KIND_FIGURES) / len(KINDS))
    card = Path("out/README.md").read_text()
    assert f"on code | 0.0000 | {figures['code_kl']:.4f} |" in card and "The other figures" not in card


@pytest.mark.parametrize("data", [OWN_TEXT, torch.arange(5, 45).view(2, 20)], ids=["text", "token ids"])
def test_the_kinds_stand_beside_the_users_data(source, tmp_path, data):
    alone = hfquant.convert(source("gpt2"), "int4-rounded", tmp_path / "alone").figures
    result = hfquant.convert(source("gpt2"), "int4-rounded", tmp_path / "beside", eval_data=data)
    assert {name: result.figures[name] for name in KIND_FIGURES} == {name: alone[name] for name in KIND_FIGURES}

    task, models = (
        task_for(tiny.build("gpt2"), source("gpt2")),
        (tiny.build("gpt2"), hfquant.from_pretrained(result.folder)),
    )
    batches = task.batches(Reader("text").read(data), None)
    with torch.no_grad():
        was, now = (torch.cat([task.outputs(m, b).logits for b in batches]).double().log_softmax(-1) for m in models)
    assert result.figures["kl"] == pytest.approx(float((was.exp() * (was - now)).sum(-1).mean()), rel=0.01)
    card = (result.folder / "README.md").read_text()
    assert card.count("probe text. The other figures are on") == 1


def test_a_model_with_no_tokenizer_has_no_kinds(tmp_path):
    tiny.build("llama").save_pretrained(tmp_path / "bare")
    ids = torch.arange(5, 45).view(2, 20)
    result = hfquant.convert(tmp_path / "bare", output=tmp_path / "out", eval_data=ids)
    assert "kl" in result.figures and not KIND_FIGURES & result.figures.keys()
    assert "probe" not in (result.folder / "README.md").read_text()
    with pytest.raises(hfquant.errors.InputError, match="has no figure code_kl"):
        hfquant.convert(tmp_path / "bare", output=tmp_path / "gated", eval_data=ids, require=["code_kl<1"])


@pytest.mark.parametrize(
    ("template", "chats"),
    [(gguf_models.CHAT_TEMPLATE, True), (None, False), ("{{ raise_exception('Tools are required.') }}", False)],
    ids=["chat", "base", "refusing template"],
)
def test_the_snippet_and_the_examples_suit_the_model(chat_model, copy_of, run, monkeypatch, capsys, template, chats):
    path = copy_of(chat_model) / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    run("convert", path.parent, "-o", "out")
    examples = Report.read(Path("out")).measurements.examples
    assert tuple(asked for asked, _, _ in examples) == (QUESTIONS if chats else PROMPTS)

    tokenizer, (asked, answer, _) = gguf_models.tokenizer("llama-bpe"), examples[0]
    turn = f"<|im_start|>user\n{asked}<|im_end|>\n<|im_start|>assistant\n"
    prompt = tokenizer(turn if chats else asked, add_special_tokens=not chats, return_tensors="pt")
    written = gguf_models.build("llama").generate(**prompt, max_new_tokens=24 if chats else 16, do_sample=False)
    assert answer == tokenizer.decode(written[0, prompt.input_ids.shape[1] :], skip_special_tokens=True) != ""

    snippet, names = re.search("```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)[1], {}
    monkeypatch.chdir("out")
    exec(snippet, names)
    assert capsys.readouterr().out.strip()
    assert (tokenizer.decode(names["inputs"]["input_ids"][0]) == turn) == chats


def test_a_template_longer_than_the_context_still_gives_examples(source, copy_of):
    folder, model = copy_of(source("gpt2")), tiny.build("gpt2")
    (folder / "chat_template.jinja").write_text("the " * 100 + "{{ messages[-1].content }}")
    with torch.no_grad():
        examples = task_for(model, folder).examples(model, built_in_text("probe"))
    assert tuple(asked for asked, _ in examples) == QUESTIONS
