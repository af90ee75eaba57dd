"""Tool calls: each family's format, the parser and the grammar made from it, and the prompt that offers the tools."""

from paddlegen.text.tools.calls import ToolCall, ToolCallDelta
from paddlegen.text.tools.formats import FORMATS, format_named
from paddlegen.text.tools.parser import CallParser
from paddlegen.text.tools.use import ToolUse

__all__ = ["FORMATS", "CallParser", "ToolCall", "ToolCallDelta", "ToolUse", "format_named"]
