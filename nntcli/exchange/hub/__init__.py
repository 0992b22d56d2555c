"""Checkpoints in the format of Hugging Face Transformers, and their PEFT adapters."""
