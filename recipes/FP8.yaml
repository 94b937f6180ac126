description: For vLLM. e4m3 weights with a scale for each row, and per-token e4m3 activations. Needs no data.
to: compressed-tensors
method: fp8
rules:
  - {kind: [embedding, head, patches], skip: true, optional: true}
expect: [cosine>=0.95, kl<=0.2, correlation>=0.95]
