"""Fast, repeatable text generation for PaddlePaddle."""

from paddlegen._lazy import exports

__version__ = "0.2.0"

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
        "loading.auto": [
            *("AutoConfig", "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM"),
            "register_model",
        ],
        "models.bart": ["BartConfig", "BartForConditionalGeneration"],
        "modeling.causal": ["CausalLM"],
        "models.cohere": ["CohereConfig", "CohereForCausalLM", "Cohere2Config", "Cohere2ForCausalLM"],
        "modeling.config": ["ModelConfig"],
        "models.ernie": ["Ernie4_5Config", "Ernie4_5ForCausalLM"],
        "models.gpt2": ["GPT2Config", "GPT2LMHeadModel"],
        "models.llama": ["LlamaConfig", "LlamaForCausalLM"],
        "models.mistral": ["MistralConfig", "MistralForCausalLM"],
        "models.qwen": ["Qwen2Config", "Qwen2ForCausalLM", "Qwen3Config", "Qwen3ForCausalLM"],
        "models.deepseek": ["DeepseekV3Config", "DeepseekV3ForCausalLM"],
        "models.ernie_moe": ["Ernie4_5_MoeConfig", "Ernie4_5_MoeForCausalLM"],
        "models.gemma": ["Gemma2Config", "Gemma2ForCausalLM", "Gemma3TextConfig", "Gemma3ForCausalLM"],
        "models.granite": ["GraniteConfig", "GraniteForCausalLM", "GraniteMoeConfig", "GraniteMoeForCausalLM"],
        "models.idefics3": [
            *("Idefics3Config", "Idefics3ForConditionalGeneration"),
            *("SmolVLMConfig", "SmolVLMForConditionalGeneration"),
        ],
        "models.paddleocr_vl": ["PaddleOCRVLConfig", "PaddleOCRVLForConditionalGeneration"],
        "models.mixtral": ["MixtralConfig", "MixtralForCausalLM"],
        "models.phi": ["Phi3Config", "Phi3ForCausalLM"],
        "models.qwen3_5": ["Qwen3_5TextConfig", "Qwen3_5ForCausalLM", "Qwen3_5MoeTextConfig", "Qwen3_5MoeForCausalLM"],
        "models.qwen_moe": ["Qwen3MoeConfig", "Qwen3MoeForCausalLM"],
        "models.smollm": ["SmolLM3Config", "SmolLM3ForCausalLM"],
        "modeling.seq2seq": ["Seq2SeqLM"],
        "models.t5": ["T5Config", "T5ForConditionalGeneration"],
        "parallel.setup": ["init_parallel"],
        "text.auto": ["AutoTokenizer"],
        "text.processor": ["AutoProcessor"],
    },
)
