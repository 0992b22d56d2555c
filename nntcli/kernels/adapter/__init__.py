"""LoRA on a few rows."""
