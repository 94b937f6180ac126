description: Product quantization at 4 bits a weight, with codes chosen by GPTQ.
method: pq
options: {block: 2, centroids: 256}
rules:
  - {kind: patches, method: row-int8, options: {weight_only: true}, optional: true}  # rounded pixels would look like texture
  - {kind: embedding, smaller_than: 1000000, method: int8, optional: true}  # position embeddings: small, and added to every token
expect: [cosine>=0.9, kl<=0.6, correlation>=0.9]
