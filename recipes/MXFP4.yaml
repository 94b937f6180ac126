description: For vLLM. OCP's 4-bit floats in groups of 32, for weights and activations, calibrated.
to: compressed-tensors
method: mxfp4
rules:
  - {kind: [embedding, head, patches], skip: true, optional: true}
expect: [cosine>=0.7, kl<=1.5, correlation>=0.7]
