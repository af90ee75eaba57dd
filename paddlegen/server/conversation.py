"""A request's messages, and the other fields that decide a chat's prompt."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from paddlegen.errors import InputError
from paddlegen.images.reading import data_of
from paddlegen.server.errors import Refusal
from paddlegen.server.validation import StrictModel, at_most, check_grammar_size, one_of

_MOST_TOOLS = 512


class _TextPart(StrictModel):
    type: Literal["text"]
    text: str


class _ImageUrl(StrictModel):
    url: str
    detail: Literal["auto", "high"] | None = None  # "low" would ask for a smaller picture


class _ImagePart(StrictModel):
    type: Literal["image_url"]
    image_url: Annotated[_ImageUrl, BeforeValidator(lambda x: {"url": x} if isinstance(x, str) else x)]

    def data(self, place: str) -> bytes:
        """Only bytes go on from here, so no address or path in a request is ever opened."""
        try:
            data = data_of(self.image_url.url)
        except InputError as error:
            raise Refusal(f"{place}: {error}", place) from None
        if data is None:
            raise Refusal(
                f"{place}: Send the image itself, as a data: URL. The server opens no address or file.", place
            )
        return data


def _plain_part(value: Any, reads_images: bool, *within: str | int) -> dict[str, Any]:
    place, kind = ".".join(map(str, within)), value.get("type") if isinstance(value, dict) else None
    if kind not in ("image", "image_url", "input_image"):
        return {"type": "text", "text": _TextPart.checked(value, *within).text}
    if not reads_images:
        raise Refusal(f"{place}.type: Input should be 'text', since this model reads no pictures.", f"{place}.type")
    return {"type": "image", "image": _ImagePart.checked(value, *within).data(f"{place}.image_url.url")}


class _Function(StrictModel):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(StrictModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function

    def plain(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": self.function.arguments}
        return {"type": self.type, "function": function} | ({} if self.id is None else {"id": self.id})


class _Message(StrictModel):
    role: str
    content: Any = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's newer name for it
    tool_calls: Annotated[list[_ToolCall], at_most(_MOST_TOOLS)] | None = None
    tool_call_id: str | None = None

    def plain(self, index: int, reads_images: bool) -> dict[str, Any]:
        reasoning = one_of({"reasoning_content": self.reasoning_content, "reasoning": self.reasoning})
        message = {
            "role": self.role,
            "content": self._content(index, reads_images),
            "name": self.name,
            "reasoning_content": reasoning,
            "tool_calls": [call.plain() for call in self.tool_calls] if self.tool_calls else None,
            "tool_call_id": self.tool_call_id,
        }
        return {name: value for name, value in message.items() if value is not None}

    def _content(self, index: int, reads_images: bool) -> Any:
        if self.role == "tool" and isinstance(self.content, dict):
            return self.content
        if isinstance(self.content, list):
            parts = [
                _plain_part(part, reads_images, "messages", index, "content", at)
                for at, part in enumerate(self.content)
            ]
            return parts or ""
        if self.content is None and self.role != "assistant":
            raise Refusal("Only an assistant's message may be without content.", "messages")
        if not isinstance(self.content, str | None):
            place = f"messages.{index}.content"
            raise Refusal(f"{place}: Input should be a text or a list of parts.", place)
        return self.content or ""


class Conversation(StrictModel):
    """The fields that decide a chat's prompt."""

    messages: Annotated[list[Any], Field(min_length=1)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Annotated[dict[str, bool | int | str], at_most(64)] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    enable_thinking: bool | None = None
    tools: Annotated[list[dict[str, Any]], at_most(_MOST_TOOLS)] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    mm_processor_kwargs: Annotated[dict[str, Any], at_most(16)] | None = None  # vLLM's, which PaddleOCR sends

    def tool_options(self) -> dict[str, Any]:
        if not self.tools and self.tool_choice in (None, "none", "auto"):
            return {}
        check_grammar_size(self.tools, "tools")
        return {name: getattr(self, name) for name in ("tools", "tool_choice", "parallel_tool_calls")}

    def plain_messages(self, reads_images: bool) -> list[dict[str, Any]]:
        # One at a time, so that a long conversation neither holds the GIL nor keeps an object for each message.
        return [
            _Message.checked(each, "messages", index).plain(index, reads_images)
            for index, each in enumerate(self.messages)
        ]
