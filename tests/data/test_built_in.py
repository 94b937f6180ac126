"""The calibration text for encoders."""

from pathlib import Path

import pytest
import tiny
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from hfquant.data import built_in
from hfquant.data.built_in import built_in_calibration, built_in_text
from hfquant.pipeline.in_memory import calibrator

FOLDER = Path(built_in.__file__).parent


def phrases(paths, length=30):
    text = " ".join(" ".join(path.read_text("utf-8") for path in paths).replace("\\n", " ").casefold().split())
    return {text[start : start + length] for start in range(len(text) - length)}


def test_it_shares_no_phrase_with_what_is_measured_on():
    measured = [*FOLDER.glob("probe*.txt"), FOLDER / "pairs.txt", FOLDER / "questions.txt"]
    added = list(FOLDER.glob("calibration_*.txt"))
    assert len(added) == 2 and not phrases(added) & phrases(measured)


@pytest.mark.parametrize(("knows", "is_multilingual"), [("words", True), ("letters", False), ("English", False)])
def test_other_languages_are_for_tokenizers_that_have_their_words(knows, is_multilingual):
    foreign = (FOLDER / "calibration_languages.txt").read_text("utf-8")
    pieces = {"words": foreign.split(), "letters": foreign, "English": ["the", "of"]}[knows]
    core = Tokenizer(models.WordLevel({piece: i for i, piece in enumerate(dict.fromkeys(["[UNK]", *pieces]))}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.FixedLength(1) if knows == "letters" else pre_tokenizers.WhitespaceSplit()
    samples = built_in_calibration(transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="[UNK]"))
    texts = {sample.value for sample in samples.items}
    assert len(texts) == len(samples) > 900 and samples.built_in
    assert texts.issuperset(foreign.splitlines()) if is_multilingual else texts.isdisjoint(foreign.splitlines())


def test_an_encoder_calibrates_on_it_and_a_language_model_does_not(source):
    def read(kind):
        model = getattr(transformers, type(tiny.build(kind)).__name__).from_pretrained(source(kind))
        return calibrator(model, None)(100_000)

    assert sum(int(batch.masks[0].sum()) for batch in read("bert").batches) > 20_000
    assert read("llama").task.built_in_calibration() == built_in_text("calibration")
