"""Tiny mixtures with both layouts of fused experts, and inputs for them."""

import tiny
import torch
import transformers as tf


def gpt_oss():
    """Its experts are transposed, have biases, and interleave the gate with the values."""
    config = tf.GptOssConfig(**tiny.DECODER, head_dim=32, num_local_experts=4, num_experts_per_tok=2)
    model = tf.GptOssForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.normal_(0, 0.1)
    return model


MODELS = {"mixtral": lambda: tiny.build("mixtral"), "gpt-oss": gpt_oss}


def words(count, seed):
    """From a vocabulary of 16, so that the first layer's inputs span few directions."""
    return {"input_ids": torch.randint(5, 21, (count, 32), generator=torch.Generator().manual_seed(seed))}


def first_call(model, inputs):
    stack, calls = model.model.layers[0].mlp.experts, []
    with stack.register_forward_pre_hook(lambda _, args: calls.append(args)):
        model(**inputs)
    return stack, calls[0]
