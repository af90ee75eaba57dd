"""A reply's calls go back into the history as they are."""

from pydantic import BaseModel

from paddlegen.text.messages import has_calls, normalize
from paddlegen.text.tools import ToolCall


class Function(BaseModel):
    name: str
    arguments: str


class ClientCall(BaseModel):
    """Shaped like a call that the openai client returns."""

    id: str
    type: str = "function"
    function: Function


def test_call_objects_read_as_their_dicts():
    plain = {"id": "abc", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    calls = [ToolCall("abc", "f", {"x": 1}), ClientCall(id="abc", function=Function(name="f", arguments='{"x": 1}'))]
    (message,) = normalize([{"role": "assistant", "content": "", "tool_calls": calls}])
    assert [{key: call[key] for key in plain} for call in message["tool_calls"]] == [plain, plain]


def test_calls_are_found_in_a_message_object():
    class ClientMessage(BaseModel):
        role: str = "assistant"
        tool_calls: list[ClientCall] | None = None

    call = ClientCall(id="abc", function=Function(name="f", arguments="{}"))
    assert has_calls([ClientMessage(tool_calls=[call])])
    assert not has_calls([ClientMessage()])
