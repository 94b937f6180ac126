description: int8 weights and fixed activation ranges, with batch norm folded. The one for convolutional networks.
method: int8-static
expect: [cosine>=0.97, kl<=0.2, correlation>=0.97]
