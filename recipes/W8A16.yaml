description: For vLLM. 8-bit weights in groups of 128, and float activations. Needs no data.
to: compressed-tensors
method: int8-uniform
rules:
  - {kind: [embedding, head, patches], skip: true, optional: true}
expect: [cosine>=0.95, kl<=0.2, correlation>=0.95]
