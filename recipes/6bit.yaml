description: For MLX. 6-bit weights in groups of 64, calibrated.
to: mlx
method: affine
options: {bits: 6}
expect: [kl<=0.6]
