"""Fast, repeatable text generation for PaddlePaddle."""

from paddlegen._lazy import exports

__version__ = "0.1.0"

__all__, __getattr__, __dir__ = exports(
    __name__,
    {
        "errors": ["PaddlegenError", "PaddlegenWarning"],
        "generation": ["generation", "GenerationConfig", "GenerationMixin"],
        "generation.streamers": ["TextIteratorStreamer", "TextStreamer"],
        "export.runner": ["ExportedModel"],
        "decoding.quiet_star.config": ["ThoughtConfig"],
        "generation.seeding": ["set_seed"],
        "hf": ["hf"],
        "llm": ["LLM", "Completion", "Score", "ToolCall"],
        "loading.auto": ["AutoConfig", "AutoModelForCausalLM", "AutoModelForSeq2SeqLM", "register_model"],
        "models.bart": ["BartConfig", "BartForConditionalGeneration"],
        "modeling.causal": ["CausalLM"],
        "models.cohere": ["CohereConfig", "CohereForCausalLM"],
        "modeling.config": ["ModelConfig"],
        "models.ernie": ["Ernie4_5Config", "Ernie4_5ForCausalLM"],
        "models.gpt2": ["GPT2Config", "GPT2LMHeadModel"],
        "models.llama": ["LlamaConfig", "LlamaForCausalLM"],
        "models.mistral": ["MistralConfig", "MistralForCausalLM"],
        "models.qwen": ["Qwen2Config", "Qwen2ForCausalLM", "Qwen3Config", "Qwen3ForCausalLM"],
        "modeling.seq2seq": ["Seq2SeqLM"],
        "models.t5": ["T5Config", "T5ForConditionalGeneration"],
        "parallel.fleet": ["init_parallel"],
        "text.auto": ["AutoTokenizer"],
    },
)
