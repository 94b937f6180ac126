description: For vLLM. 4-bit weights in groups of 128, calibrated, and float activations.
to: compressed-tensors
method: int4-uniform
options: {group: 128}
rules:
  - {kind: [embedding, head, patches], skip: true, optional: true}
expect: [cosine>=0.9, kl<=0.6, correlation>=0.9]
