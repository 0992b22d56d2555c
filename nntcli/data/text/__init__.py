"""Text: a model's tokenizer and chat template, and the files that they turn into tokens."""
