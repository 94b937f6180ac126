"""hfquant beside the other ways to run a model on a CPU: size, fidelity and speed, in one run.

It prints the model's table, and then its rows for the table of the fastest peers.
"""

import argparse
import copy
import io
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers
from runtimes import CTranslate2, LlamaCpp, OnnxRuntime, OpenVino, Runtime
from turns import speedup, time_in_turns
from workloads import Workload, clips_of, transcribe, workloads_of

import hfquant
from hfquant.hub.model_files import locate
from hfquant.report.results import Report
from hfquant.tasks.metrics.basic import word_errors
from hfquant.workbench.source_model import DataOptions, SourceModel

FLOAT = "float32"
Times = dict[str, list[float]]  # each contender's seconds, in each round of one workload


def torch_ao(source: SourceModel, _: Path) -> Any:
    return torch.ao.quantization.quantize_dynamic(source.bench.reference, {torch.nn.Linear}, dtype=torch.qint8)


def torchao(source: SourceModel, _: Path) -> Any:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model := copy.deepcopy(source.bench.reference), Int8WeightOnlyConfig())
    return model


def bitsandbytes(source: SourceModel, _: Path) -> Any:
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    return type(source.skeleton).from_pretrained(source.files.folder, dtype=torch.float32, quantization_config=settings)


def bfloat16(source: SourceModel, _: Path) -> Any:
    def cast_inputs(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, {name: x.bfloat16() if name == "pixel_values" else x for name, x in kwargs.items()}

    model = source.load(source.files.folder, "bfloat16")
    model.register_forward_pre_hook(cast_inputs, with_kwargs=True)
    return model


PEERS: dict[str, Callable[[SourceModel, Path], Any]] = {
    "bfloat16": bfloat16,
    "torch.ao": torch_ao,
    "torchao": torchao,
    "bitsandbytes": bitsandbytes,
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "ctranslate2": CTranslate2,
}
FULL_NAMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "ctranslate2": "CTranslate2"}


@dataclass
class Contender:
    name: str
    model: Any
    size: int
    fidelity: str = ""


def size_of(model: Any) -> int:
    if isinstance(model, Runtime):
        return model.size
    torch.save(model.state_dict(), saved := io.BytesIO())
    return saved.tell()


def without_head(model: str, folder: Path) -> Path:
    if not folder.exists():
        transformers.AutoModel.from_pretrained(model).save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def load_ours(source: SourceModel, args: argparse.Namespace, folder: Path) -> Contender:
    checkpoint = args.converted or folder / Path(args.recipe).stem
    if not args.converted and not checkpoint.exists():
        data = {"calibration": args.calibration, "eval_data": args.eval_data}
        start = time.perf_counter()
        hfquant.convert(args.source, args.recipe, checkpoint, benchmark=False, **data)
        print(f"hfquant converted it in {time.perf_counter() - start:.1f} s.")
    if (report := Report.read(checkpoint)) is None:
        raise SystemExit(f"{checkpoint} is not a folder that hfquant converted.")
    return Contender(f"hfquant {report.recipe['name']}", source.load(checkpoint), report.weight_bytes)


def load_peers(source: SourceModel, args: argparse.Namespace, folder: Path) -> list[Contender]:
    builders = {FULL_NAMES.get(name, name): partial(PEERS[name], source, folder) for name in args.peers}
    for path in args.gguf:
        name = f"llama.cpp {path.stem.split('-')[-1]}"
        builders[name] = partial(LlamaCpp, source, path, not args.no_flash_attention)
    peers = []
    for name, build in builders.items():
        try:
            model = build()
            peers.append(Contender(name, model, size_of(model)))
        except (ImportError, NotImplementedError) as error:
            print(f"{name} is not run: {error}")
    return peers


@cache
def transcripts(model: Any, source: SourceModel) -> list[str]:
    decode = partial(source.task.inputs.tokenizer.decode, skip_special_tokens=True)
    return [decode(transcribe(model, clip)) for clip in clips_of(source)]


def fidelity_of(model: Any, source: SourceModel) -> str:
    if source.config.model_type == "whisper":  # CTranslate2 gives tokens, and no logits
        return f"WER {word_errors(transcripts(source.bench.reference, source), transcripts(model, source)).value:.4f}"
    figures = source.bench.fidelity(model)[0]
    return f"cosine {figures['cosine']:.4f}" if "cosine" in figures else f"KL {figures['kl']:.4f}"


def speed_cell(name: str, workload: Workload, times: Times) -> str:
    """A multiple of float32's speed. For float32 itself, and without it, an absolute figure."""
    seconds = statistics.median(times[name])
    if FLOAT not in times and workload.tokens:
        return f"{workload.tokens / seconds:.1f} tokens/s"
    if name == FLOAT or FLOAT not in times:
        return f"{seconds * 1e3:.{0 if seconds > 0.1 else 1}f} ms"
    return f"{speedup(times[name], times[FLOAT]):.2f}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |")


def print_model_table(
    model: str, contenders: list[Contender], workloads: dict[str, Workload], times: dict[str, Times]
) -> None:
    print()
    print_row(model, "MB", "Fidelity", *times)
    print("|---|--:|---|" + "--:|" * len(times))
    for contender in contenders:
        speeds = (speed_cell(contender.name, workloads[work], times[work]) for work in times)
        print_row(contender.name, f"{contender.size / 1e6:.0f}", contender.fidelity, *speeds)


def print_fastest_peers(
    model: str, ours: Contender, peers: list[Contender], workloads: dict[str, Workload], times: dict[str, Times]
) -> None:
    print("\n| Model | Work | hfquant | Fidelity | Fastest peer | Its speed | Its fidelity | Lead |")
    print("|---|---|--:|---|---|--:|---|--:|")
    label = f"{Path(model).name}, {ours.name.removeprefix('hfquant ')}"
    for work, taken in times.items():
        leads = [speedup(taken[ours.name], taken[peer.name]) for peer in peers]
        peer = peers[leads.index(min(leads))]
        our_speed, its_speed = (speed_cell(one.name, workloads[work], taken) for one in (ours, peer))
        print_row(label, work, our_speed, ours.fidelity, peer.name, its_speed, peer.fidelity, f"{min(leads):.2f}")


@torch.no_grad()
def compare(args: argparse.Namespace, folder: Path) -> None:
    args.source = without_head(args.model, folder / "source") if args.no_head else args.model
    source = SourceModel(locate(args.source))
    source.read_data(DataOptions(args.calibration, args.eval_data))
    ours, peers = load_ours(source, args, folder), load_peers(source, args, folder)
    contenders = [ours, *peers]
    if not args.no_float:
        reference = source.bench.reference
        contenders.insert(0, Contender(FLOAT, reference, sum(tensor.nbytes for tensor in reference.parameters())))

    workloads, times = workloads_of(source, args.depth), {}
    for name, workload in workloads.items() if args.seconds else ():
        if args.work is None or name in args.work:
            times[name] = time_in_turns({one.name: workload.prepare(one.model) for one in contenders}, args.seconds)
            print(f"{name}: {workload.description}, {len(times[name][ours.name])} rounds", flush=True)
    print(f"{hfquant.explain(ours.model)} Threads: {torch.get_num_threads()}.")
    for contender in () if args.no_fidelity or args.no_float else (ours, *peers):
        contender.fidelity = fidelity_of(contender.model, source)

    print_model_table(args.model, contenders, workloads, times)
    if peers and times:
        print_fastest_peers(args.model, ours, peers, workloads, times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--recipe", default="int8-dynamic")
    parser.add_argument("--calibration")
    parser.add_argument("--eval-data")
    parser.add_argument("--converted", type=Path, help="a checkpoint of the model, to use in place of converting it")
    parser.add_argument("--keep", type=Path, help="a folder for this model's conversions, which later runs reuse")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--gguf", nargs="+", type=Path, default=[], help="files for llama.cpp, named as in x-Q8_0.gguf")
    parser.add_argument("--no-flash-attention", action="store_true", help="for llama.cpp, which has it on by default")
    parser.add_argument(
        "--work", nargs="+", choices=("batch", "single", "prefill", "decode", "eight", "long decode", "one clip")
    )
    parser.add_argument("--depth", type=int, default=2048, help="cached tokens, for long decode")
    parser.add_argument(
        "--seconds", type=float, default=10, help="for each workload, in 3 rounds or more; 0 times none"
    )
    parser.add_argument("--no-head", action="store_true", help="take a text encoder as AutoModel loads it")
    parser.add_argument("--no-float", action="store_true", help="leave out float32 and fidelity, for a large model")
    parser.add_argument("--no-fidelity", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        compare(args, folder)


if __name__ == "__main__":
    main()
