description: For MLX. 2-bit weights in groups of 64, calibrated.
to: mlx
method: affine
options: {bits: 2}
expect: [kl<=4]
