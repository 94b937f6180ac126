"""The figures that a requirement may name: what each is called, its unit, its range, and which way is better."""

import math
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Figure:
    label: str
    unit: Literal["share", "correlation", "drop", "number"] = "number"  # all but numbers can be given in percent
    low: float = 0
    high: float = math.inf
    higher_is_better: bool = True
    scale: float = 1  # the value that stands for 100%, in JSON and Python
    form: str = "{:.4f}"  # the format string of a value on the card

    @property
    def perfect(self) -> float:
        return self.high if self.higher_is_better else self.low


def _share(label: str, form: str = "{:.2%}") -> Figure:
    return Figure(label, "share", high=1, form=form)


SIZES = {"megabytes": Figure("Megabytes", higher_is_better=False), "compression": Figure("Compression")}
FIDELITY = {
    "cosine": Figure("Cosine to the source's vectors", "correlation", -1, 1),
    "kl": Figure("KL divergence from the source", higher_is_better=False),
    "agreement": _share("Same top choice as the source", "{:.1%}"),
    "correlation": Figure("Correlation with the source's scores", "correlation", -1, 1),
    "perplexity_ratio": Figure("Perplexity over the source's", higher_is_better=False, form="{:.3f}"),
}
METRICS = {
    "accuracy": _share("Accuracy"),
    "spearman": Figure("Spearman × 100", "share", -100, 100, scale=100, form="{:.2f}"),
    "perplexity": Figure("Perplexity", low=1, higher_is_better=False, form="{:.2f}"),
    "wer": Figure("Word error rate", "share", higher_is_better=False, form="{:.2%}"),
    "ndcg": _share("nDCG@10"),
    "mrr": _share("MRR@10"),
    "recall": _share("Recall@10"),
    "f1": _share("F1"),
    "exact_match": _share("Exact match"),
    "chrf": _share("chrF"),
}
# Fidelity is also measured on each modality, and on each kind of text.
PARTS = {
    "text": "text",
    "image": "images",
    "prose": "prose",
    "chat": "chat",
    "code": "code",
    "maths": "maths",
    "languages": "other languages",
    "long": "a long text",
}
SPEEDS = ("speedup", "batch_speedup", "single_speedup", "prefill_speedup", "decode_speedup")


def _drop_figure(metric: Figure) -> Figure:
    is_bounded = metric.high < math.inf
    most = 1 if is_bounded else math.inf
    return Figure(f"Drop in {metric.label}", "drop", -most, most, higher_is_better=False, form="{:.2%}")


PART_FIDELITY = {
    f"{part}_{name}": replace(FIDELITY[name], label=f"{FIDELITY[name].label}, on {words}")
    for part, words in PARTS.items()
    for name in ("cosine", "kl")
}
DROPS = {f"{name}_drop": _drop_figure(metric) for name, metric in METRICS.items()}
QUALITY = FIDELITY | PART_FIDELITY | METRICS | DROPS  # all that comes from running the model on data
FIGURES = (
    SIZES
    | {"memory_megabytes": Figure("Megabytes in memory", higher_is_better=False)}
    | QUALITY
    | {name: Figure("Speedup") for name in SPEEDS}
)


def base_name(name: str) -> str:
    """`kl` for `code_kl`, `accuracy` for `accuracy_drop`, and otherwise the name itself."""
    return name.partition("_")[2] if name in PART_FIDELITY else name.removesuffix("_drop")


def drop(metric: str, before: float, after: float) -> float:
    """How much worse a metric is than the source's, as a fraction: 0.01 is one point, or for perplexity 1% more."""
    figure = METRICS[metric]
    worse = before - after if figure.higher_is_better else after - before
    return worse / (before if figure.unit == "number" else figure.scale)


def metric_figures(metrics: dict[str, tuple[float, float]]) -> dict[str, float]:
    """Turns each metric's (source, quantized) values into the figures NAME, float_NAME and NAME_drop."""
    found: dict[str, float] = {}
    for name, (before, after) in metrics.items():
        found |= {name: after, f"float_{name}": before}
        found |= {f"{name}_drop": drop(name, before, after)} if name in METRICS else {}
    return found
