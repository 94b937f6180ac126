description: int8 weights and float activations, for decoding on a GPU.
method: row-int8
options: {weight_only: true}
rules:
  - {kind: [embedding, head], skip: true, optional: true}
expect: [cosine>=0.95, kl<=0.2, correlation>=0.95]
