"""Quantized modules: finding the weights of a model, and putting formats in their place."""
