description: For vLLM. int8 weights and per-token int8 activations. Folds in SmoothQuant if given calibration data.
to: compressed-tensors
method: row-int8
rules:
  - {kind: [embedding, head, patches], skip: true, optional: true}
expect: [cosine>=0.95, kl<=0.2, correlation>=0.95]
