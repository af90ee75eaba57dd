"""The engine: one step (schedule, forward, sample, update) under `generate`, `LLM` and the server."""
