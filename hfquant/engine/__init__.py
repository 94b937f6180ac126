"""Runs a whole forward pass or decode step in one call into C, for models that are as transformers builds them.

Any other model, or call, runs on the plain layers: transformers' own code over the modules of `hfquant.layers`.
A call passes through these modules, in order:

    attach         replaces one model's `forward` and `generate` with stand-ins that call the engine
    generate       a lean loop for greedy and sampled decoding
    forward        takes a call to the engine, or hands it to the model's own code
    understanding  checks that the model is as transformers builds it, and that nothing in it is patched or hooked
    snapshot       notices, at every call, whether the model has changed since that check
    families/      for each kind of model, its layers as ops
    cache          the KV cache, inside transformers' DynamicCache; `kv_store` is its memory
    states         the states of recurrent layers, in that same cache
    graph          collects ops; `passes` orders them and plans their buffers; `program` runs them
"""
