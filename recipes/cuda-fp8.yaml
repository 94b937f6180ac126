description: e4m3 weights and per-token e4m3 activations, for GPUs from Ada and Hopper on.
method: fp8
rules:
  - {kind: [embedding, head, patches], skip: true, optional: true}
expect: [cosine>=0.95, kl<=0.2, correlation>=0.95]
