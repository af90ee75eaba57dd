"""transformers' text-generation pipeline, as far as model cards use it."""

from collections.abc import Iterable, Mapping
from typing import Any

from paddlegen.decoding.config import checks, precedence
from paddlegen.decoding.config.generation_config import MAX_LENGTHS, STRATEGY
from paddlegen.errors import InputError
from paddlegen.generation.transformers.config import GenerationConfig
from paddlegen.text.incremental import IncrementalDecoder


class TextGenerationPipeline:
    """Continues texts and chats. The `options` given here are the defaults of every call."""

    def __init__(self, model: Any, tokenizer: Any, **options: Any) -> None:
        self.model, self.tokenizer, self._options = model, tokenizer, options

    def __call__(self, text_inputs: Any, **options: Any) -> Any:
        """For a text or a list of messages, a `{"generated_text": ...}` for each sequence. For several, a list each.

        `options` are those of `generate`, and `return_full_text`, `batch_size` and `truncation`.
        """
        if isinstance(text_inputs, Iterable) and not isinstance(text_inputs, str | Mapping):
            text_inputs = list(text_inputs)
        alone = not isinstance(text_inputs, list) or _is_chat(text_inputs)
        prompts, options = [text_inputs] if alone else text_inputs, self._options | options
        size = checks.positive_count("batch_size", options.pop("batch_size", None) or 1)
        results = [
            each for at in range(0, len(prompts), size) for each in self._continue(prompts[at : at + size], **options)
        ]
        return results[0] if alone else results

    def _continue(
        self, prompts: list[Any], return_full_text: bool = True, truncation: Any = None, **options: Any
    ) -> list[list[dict[str, Any]]]:
        limit = {"truncation": truncation, "max_length": options.get("max_length")} if truncation else {}
        rows = [self._encode(prompt, limit) for prompt in prompts]
        options |= {"attention_mask": [[1] * len(row) for row in rows], "return_dict_in_generate": False}
        sequences = self.model.generate(rows, **self._defaults(options) | options)[:, max(map(len, rows)) :].tolist()
        count, results = len(sequences) // len(rows), []
        for index, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
            # A continuation is decoded behind its prompt, so that its first word keeps its space.
            context = row if _is_continued(prompt) else []
            texts = [self._decode(context, ids) for ids in sequences[index * count : (index + 1) * count]]
            results.append([{"generated_text": _joined(prompt, text) if return_full_text else text} for text in texts])
        return results

    def _encode(self, prompt: Any, limit: dict[str, Any]) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt, **limit)
        if not _is_chat(prompt):
            raise InputError(f"A prompt is a text or a list of messages, not {prompt!r:.60}.")
        ending = "continue_final_message" if _is_continued(prompt) else "add_generation_prompt"
        return self.tokenizer.apply_chat_template(prompt, **{ending: True}, **limit)

    def _decode(self, context: list[int], ids: list[int]) -> str:
        decoder = IncrementalDecoder(self.tokenizer, context, skip_special_tokens=True)
        return decoder.push(ids) + decoder.flush()

    def _defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        """The pipeline's own options, which count where neither the caller nor the checkpoint has chosen."""
        given = options.get("generation_config") or {}
        chosen = vars(precedence.model_defaults(self.model)) | vars(precedence.as_config(given))
        asked = {name: value for name, value in options.items() if value is not None}
        defaults: dict[str, Any] = {"tokenizer": self.tokenizer}
        if {*chosen, *asked}.isdisjoint(MAX_LENGTHS):
            defaults["max_new_tokens"] = 256
        strategy = GenerationConfig(do_sample=True)
        for source in (chosen, asked):
            strategy.update(**{name: source[name] for name in STRATEGY if name in source})
        defaults["decode_strategy"] = strategy.decode_strategy
        if strategy.do_sample and "temperature" not in chosen:
            defaults["temperature"] = 0.7
        if self.tokenizer.pad_token_id is not None:
            defaults["pad_token_id"] = self.tokenizer.pad_token_id
        return defaults


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and all(isinstance(each, Mapping) for each in prompt)


def _is_continued(prompt: Any) -> bool:
    return isinstance(prompt, str) or prompt[-1].get("role") == "assistant"


def _joined(prompt: Any, text: str) -> Any:
    if isinstance(prompt, str):
        return prompt + text
    if _is_continued(prompt):
        return [*prompt[:-1], {**prompt[-1], "content": prompt[-1]["content"] + text}]
    return [*prompt, {"role": "assistant", "content": text}]
