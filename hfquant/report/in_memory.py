"""`hfquant.benchmark`: the measurements of a model card, for two models in memory."""

from torch import nn

from hfquant.data import Reader, built_in_text
from hfquant.errors import InputError
from hfquant.report.bench import Bench, held_bytes
from hfquant.tasks import task_for


def benchmark(original: nn.Module, quantized: nn.Module, data: object = None) -> dict[str, float]:
    """Measures the size, speed and fidelity of a quantized model against its float original.

    Args:
        original: The float model, in eval mode. Its tokenizer or processor, if any, is loaded from its `name_or_path`.
        quantized: The quantized model, in eval mode. `quantize` works in place, so give it a `copy.deepcopy` of
            `original`.
        data: The inputs to measure on: one batch (a tensor, or a mapping of keyword arguments), a file or folder, an
            https URL, a Hub dataset's id, or an iterable of texts, images, records or batches. A text model with a
            tokenizer needs none, and is then measured on hfquant's built-in text. A model of images and text takes
            either or both. With no images it is measured on synthetic ones, and a warning says so.

    Returns:
        The figures, under the names that requirements use. `megabytes`, `float_megabytes` and `compression` count the
        tensors in memory. Fidelity (`cosine`, `kl`, `agreement`, `correlation`, `perplexity_ratio`) and speed
        (`batch_speedup` and `single_speedup`, or `prefill_speedup` and `decode_speedup`) depend on the kind of model,
        and `speedup` is the lowest speedup. If other programs keep the machine busy, there are no speeds, and a warning
        says so. Where `data` allows a task metric such as `accuracy` or `perplexity`, it is included, with the
        original's as `float_accuracy` or `float_perplexity`.

    Raises:
        InputError: If the two are the same object, if either is in training mode, or if `data` is unreadable, or is
            needed and missing.
        HfquantError: If the outputs are not finite.
    """
    if original is quantized:
        raise InputError("These are one model: quantize works in place. Give it a copy.deepcopy of the original.")
    if original.training or quantized.training:
        raise InputError("Call .eval() on both models first, or dropout would count as error.")
    task = task_for(original, getattr(original, "name_or_path", None))
    if data is None and not task.inputs.reads_text:
        raise InputError("Pass some real inputs of this model, such as one batch.")
    samples = built_in_text("probe") if data is None else task.read(Reader(task.inputs.modality), data)
    if data is not None:
        task.inputs.report_unused(samples)
    measured = Bench(task, samples, lambda dtype: original, "float32").measure(quantized)
    before, after = held_bytes(original), held_bytes(quantized)
    return {
        "megabytes": after / 1e6,
        "float_megabytes": before / 1e6,
        "compression": before / after,
        **measured.figures,
    }
