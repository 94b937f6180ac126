description: For vLLM. e4m3 weights in tiles of 128 by 128, and e4m3 activations in groups of 128. Needs no data.
to: compressed-tensors
method: fp8-block
rules:
  - {kind: [embedding, head, patches], skip: true, optional: true}
expect: [cosine>=0.95, kl<=0.2, correlation>=0.95]
