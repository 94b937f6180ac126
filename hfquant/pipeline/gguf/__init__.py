"""`convert --to gguf`. Importing any module here needs the `gguf` extra.

`build` runs a conversion: `plan` gives each tensor a type, or `search` does for `auto`, and `write` makes the files.
`measure` then takes their `fidelity` and `speed`, through the programs in `llama_cpp` where those are installed.
The data for fidelity is a `language_probe` or an `embedding_probe`.
"""
