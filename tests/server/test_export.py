"""`paddlegen serve` on an export."""

import json
import urllib.request

import openai
import pytest

from tests.engine.models import TIDE, user
from tests.server.conftest import KEY, serving


@pytest.mark.slow
@pytest.mark.usefixtures("on_a_cpu")
def test_an_export_answers_as_its_model_does(llm, tmp_path):
    llm.model.to_static(tmp_path / "model", kernels="native")
    with serving(tmp_path / "model") as server:
        create, messages = server.client.chat.completions.create, [user("When is high tide?")]
        options = {"temperature": 1.0, "seed": 3, "frequency_penalty": 0.5}
        wanted = llm.chat(messages, max_new_tokens=30, stop_strings="ou", **options)
        chunks = create(model="any", messages=messages, max_tokens=30, stop="ou", stream=True, **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == wanted.content

        (choice,) = create(model="any", messages=messages, tools=[TIDE], tool_choice="required", max_tokens=300).choices
        calls = llm.chat(messages, tools=[TIDE], tool_choice="required", max_new_tokens=300).tool_calls
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [
            call.arguments for call in calls
        ]
        with pytest.raises(openai.BadRequestError, match="written with num_beams"):
            create(model="any", messages=messages, extra_body={"num_beams": 2})
        request = urllib.request.Request(f"{server.url}/metrics", headers={"Authorization": f"Bearer {KEY}"})
        assert b"paddlegen_prompts_running 0.0" in urllib.request.urlopen(request).read()
