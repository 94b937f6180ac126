description: For MLX. 4-bit weights in groups of 64, calibrated.
to: mlx
method: affine
options: {bits: 4}
expect: [kl<=0.6]
