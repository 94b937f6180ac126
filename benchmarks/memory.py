"""Peak resident memory and time of converting and loading random Llama models. Other options go to `convert`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OPTIONS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
SHAPES = {"1b": (2048, 5632, 32, 32, 8000), "8b": (4096, 14336, 32, 8, 128256), "70b": (8192, 28672, 64, 8, 128256)}
MAKE = f"""import json, pathlib, sys, tokenizers, transformers
sys.path.insert(0, {str(Path(__file__).parent)!r})
from random_llama import write_source
shape = json.loads(sys.argv[2])
write_source(transformers.LlamaConfig(**shape), pathlib.Path(sys.argv[1]))
letters = {{chr(code): code for code in range(8000)}}  # so that a calibrated recipe can sample text
tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token=chr(0)))
transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(sys.argv[1])
"""
IMPORTS = "import sys, torch, hfquant.loader.config; from transformers import LlamaForCausalLM"
LOAD = f"{IMPORTS}; hfquant.from_pretrained(sys.argv[1]).generate(torch.tensor([[1]]), max_new_tokens=2)"


def measure(*arguments: object) -> tuple[float, float]:
    """Seconds, and the peak in MB, which counts mapped files."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, arguments
    return round(time.perf_counter() - start, 1), round(usage.ru_maxrss * 1024 / 1e6)


def megabytes(folder: Path) -> int:
    return round(sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 24])
    parser.add_argument("--shape", choices=SHAPES, default="1b", help="that of a block, and of the vocabulary")
    arguments, options = parser.parse_known_args()
    print(json.dumps({"imports": measure("-c", IMPORTS)}))
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "source"), Path(folder, "out")
            shape = dict(zip(OPTIONS, SHAPES[arguments.shape], strict=True), num_hidden_layers=layers)
            measure("-c", MAKE, source, json.dumps(shape))
            convert, load = (
                measure("-m", "hfquant", "convert", source, "-o", output, "--no-benchmark", *options),
                measure("-c", LOAD, output),
            )
            print(
                json.dumps(
                    {
                        "layers": layers,
                        "source": megabytes(source),
                        "result": megabytes(output),
                        "convert": convert,
                        "load": load,
                    }
                )
            )
