"""Language models: causal, masked, and those with an encoder and a decoder."""
