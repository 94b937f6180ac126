"""GGUF files for llama.cpp, Ollama and LM Studio. It needs the `gguf` extra."""
