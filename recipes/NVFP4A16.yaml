description: For vLLM. NVFP4 weights, calibrated, and float activations.
to: compressed-tensors
method: nvfp4
options: {weight_only: true}
rules:
  - {kind: [embedding, head, patches], skip: true, optional: true}
expect: [cosine>=0.9, kl<=0.6, correlation>=0.9]
