description: int8 weights, with activations rounded at run time. Fast and faithful on a CPU; needs no data.
method: int8
rules:
  - {kind: patches, method: row-int8, options: {weight_only: true}, optional: true}  # rounded pixels would look like texture
  - {kind: conv, smaller_than: 0.2%, skip: true, optional: true}  # the first convolutions are small, yet would cause most of the error
expect: [cosine>=0.98, kl<=0.1, correlation>=0.98]
