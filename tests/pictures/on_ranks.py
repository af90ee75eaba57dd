"""Run under the launcher: every rank holds sharded models to transformers, and int8 ones to one process."""

import json
import sys

import numpy as np
import pytest

import paddlegen
from paddlegen.errors import InputError
from tests.pictures.recorded import Recorded, generated, inputs_of
from tests.support.tiny_vision import ask, noise, tiny_conversations

if __name__ == "__main__":
    layout, *folders = sys.argv[1:]
    mesh, chats = paddlegen.init_parallel(**json.loads(layout)), tiny_conversations()
    load = paddlegen.AutoModelForImageTextToText.from_pretrained
    for folder in folders:
        processor = paddlegen.AutoProcessor.from_pretrained(folder)
        inputs = inputs_of(processor, chats.values())
        for backend in ("paddle", "native"):
            model = load(folder, parallel=mesh, backend=backend)
            recorded = Recorded(model.config.model_type)
            recorded.check_forward(model, chats, inputs)
        assert generated(model, inputs, max_new_tokens=10) == recorded.tokens(chats)
        llm = paddlegen.LLM(model, tokenizer=processor)
        for _ in range(2):
            replies = llm.chat(list(chats.values()), max_new_tokens=10)
            assert [reply.token_ids for reply in replies] == recorded.tokens(chats)
        with pytest.raises(InputError, match="differ in the prompts"):
            llm.chat(ask(noise(20, 20, mesh.rank)))
        sharded, alone = (load(folder, quantize="int8", parallel=each)(**inputs).logits for each in (mesh, None))
        assert np.array_equal(sharded.numpy(), alone.numpy())
