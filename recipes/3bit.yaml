description: For MLX. 3-bit weights in groups of 64, calibrated.
to: mlx
method: affine
options: {bits: 3}
expect: [kl<=1.5]
