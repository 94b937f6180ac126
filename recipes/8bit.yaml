description: For MLX. 8-bit weights in groups of 64, rounded to nearest. Needs no data.
to: mlx
method: affine
options: {bits: 8, feedback: false}
expect: [kl<=0.1]
