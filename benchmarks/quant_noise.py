"""What Quant-Noise gains over the same training without it: quant_noise.py MODEL TRAINING_TEXT EVALUATION_TEXT"""

import sys
import tempfile

import hfquant

TRAINING = {"updates": 60, "loss": "task", "learning_rate": 5e-5}
TARGETS = {
    "int4-uniform": ({"options": {"feedback": False}}, {"kind": "scalar", "bits": 4, "p": 0.5, "activations": False}),
    "pq": ({"options": {"plain": True, "block": 2}}, {"kind": "block", "block": 2, "p": 0.05}),
}

if __name__ == "__main__":
    model, training, evaluation = sys.argv[1:]
    for method, (settings, noise) in TARGETS.items():
        for used in (None, noise):
            rules = [{"kind": "embedding", "method": "int8"}]
            recipe = {"method": method, **settings, "rules": rules, "finetune": TRAINING | {"noise": used}}
            with tempfile.TemporaryDirectory() as folder:
                data = {"calibration": training, "eval_data": evaluation}
                figures = hfquant.convert(
                    model, recipe, f"{folder}/out", benchmark=False, require="kl<100", **data
                ).figures
            kind = used["kind"] if used else "none"
            metric = "perplexity" if "perplexity" in figures else "accuracy"
            print(
                f"| {method} | {kind} | {metric} {figures[metric]:.4g} | {figures['kl']:.3f} |",
                flush=True,
            )
