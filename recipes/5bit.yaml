description: For MLX. 5-bit weights in groups of 64, calibrated.
to: mlx
method: affine
options: {bits: 5}
expect: [kl<=0.6]
