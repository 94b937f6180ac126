description: 4-bit weights rounded by GPTQ. Half the size of int8, at some cost in fidelity.
method: int4
options: {fifth_bit: true}
rules:
  - {kind: patches, method: row-int8, options: {weight_only: true}, optional: true}  # rounded pixels would look like texture
  - {kind: embedding, smaller_than: 1000000, method: int8, optional: true}  # position embeddings: small, and added to every token
expect: [cosine>=0.9, kl<=0.6, correlation>=0.9]
