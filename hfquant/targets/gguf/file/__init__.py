"""What a GGUF file holds: a model's tensors under llama.cpp's names, its metadata and its tokenizer."""
