"""Tiny models that have a tokenizer, and what plain `generate` makes of them."""

from tests.support.tiny import write_tiny
from tests.text import cases

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}{% if hurry %} quickly{% endif %}"
)
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["北京", 'a "b"', None]}, "maxItems": 3},
    },
    "required": ["name", "age", "tags"],
    "additionalProperties": False,
}
PORT = {"type": "object", "properties": {"port": {"enum": ["Brest", "Cádiz", "上海"]}}, "required": ["port"]}
TIDE = {"type": "function", "function": {"name": "tide", "description": "Tells the tide.", "parameters": PORT}}


def write_chat_model(folder, family="llama", *, with_bytes=False, **overrides):
    """Its SentencePiece tokenizer lacks the model's last 200 ids."""
    # With the byte tokens, a random model writes broken characters and stray line ends.
    banned = {} if with_bytes else {"suppress_tokens": list(range(5, 261))}
    files = {
        "tokenizer.model": ["recorded", "bpe.model"],
        "tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE},
        "generation_config.json": {**banned, "eos_token_id": 2, "pad_token_id": 0},
    }
    return cases.fill(write_tiny(folder, family, vocab_size=800, **overrides), files)


def plain_texts(model, tokenizer, prompt, **options):
    """The texts that `model.generate` gives for a text or for messages."""
    continues = isinstance(prompt, str)
    ids = tokenizer.encode(prompt) if continues else tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
    rows, _ = model.generate([ids], vocab_limit=len(tokenizer), tokenizer=tokenizer, **options)
    before = ids if continues else []
    known = tokenizer.decode(before, skip_special_tokens=True)
    return [tokenizer.decode(before + row, skip_special_tokens=True).removeprefix(known) for row in rows.tolist()]


def user(text):
    return {"role": "user", "content": text}
