description: 4-bit weights with calibrated error feedback. Half the size of int8, at some cost in fidelity.
method: int4
rules:
  - {kind: embedding, smaller_than: 1000000, method: int8, optional: true}  # positions: few bytes, and every token meets them
expect: [cosine>=0.9, kl<=0.6, correlation>=0.9]
