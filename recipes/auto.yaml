description: The best mix of formats for --max-size, or the smallest that meets a --require on fidelity.
method: int8
search: true
expect: [cosine>=0.7, kl<=1.5, correlation>=0.7]
