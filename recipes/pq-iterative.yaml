description: pq-2bit in stages, distilling from the float model in between. It takes minutes, and is more faithful.
extends: pq-2bit
calibration_tokens: 49152
finetune: {stages: 2, updates: 300, learning_rate: 3.0e-5}
