"""A batch is padded with a token that the model has a row for."""

import pytest
import tiny
import torch

from hfquant.data import Reader
from hfquant.tasks import task_for

TEXTS = ["the sea", "it was late , and we went home"]


@pytest.mark.parametrize("kind", ["bert", "classifier", "t5"])
def test_a_pad_token_beyond_the_embedding_table_changes_no_output(source, copy_of, kind):
    model, folder, tokenizer = tiny.build(kind), copy_of(source(kind)), tiny.tokenizer()
    tokenizer.add_tokens([f"<extra {i}>" for i in range(model.config.vocab_size - len(tokenizer))])
    tokenizer.add_special_tokens({"pad_token": "<filler>"})
    assert tokenizer.pad_token_id >= model.config.vocab_size
    tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def result(location):
        task = task_for(model, location)
        (batch,) = task.batches(Reader("text").read(TEXTS), model)
        assert not batch.masks[0].all()
        outputs = task.outputs(model, batch)
        return outputs.vectors if outputs.logits is None else outputs.logits

    torch.testing.assert_close(result(folder), result(source(kind)))
