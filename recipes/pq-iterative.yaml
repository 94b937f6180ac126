description: pq-2bit in stages, distilling from the float model in between. It takes minutes, and is more faithful.
extends: pq-2bit
finetune: {stages: 3, updates: 600}
