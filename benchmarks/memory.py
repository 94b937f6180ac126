"""Peak resident memory and time of converting and loading random Llama models. Other options go to `convert`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MAKE = f"""import pathlib, sys, tokenizers, transformers
sys.path.insert(0, {str(Path(__file__).parent)!r})
from random_llama import write_source
shape = dict(hidden_size=2048, intermediate_size=5632, vocab_size=8000, num_hidden_layers=int(sys.argv[2]))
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
    arguments, options = parser.parse_known_args()
    print(json.dumps({"imports": measure("-c", IMPORTS)}))
    for layers in arguments.layers:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "source"), Path(folder, "out")
            measure("-c", MAKE, source, layers)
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
