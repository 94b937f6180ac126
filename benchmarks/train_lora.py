"""Fine-tunes a LoRA adapter on all of a language model's linear layers, for `gguf_types.py --lora`.

python benchmarks/train_lora.py SOURCE TEXT FOLDER
"""

import argparse
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

RANK, STEPS, WIDTH, LEARNING_RATE = 16, 40, 256, 5e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("text", type=Path)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    ids = AutoTokenizer.from_pretrained(arguments.source)(arguments.text.read_text(encoding="utf-8"), verbose=False)
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(arguments.source, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], LEARNING_RATE)
    for window in torch.tensor(ids.input_ids[: STEPS * WIDTH]).view(STEPS, 1, WIDTH):
        model(input_ids=window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
