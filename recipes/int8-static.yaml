description: int8 weights and fixed activation ranges, with batch norm folded. The one for convolutional networks.
method: int8-static
rules:
  - {kind: patches, method: row-int8, options: {weight_only: true}, optional: true}  # rounded pixels would look like texture
expect: [cosine>=0.97, kl<=0.2, correlation>=0.97]
