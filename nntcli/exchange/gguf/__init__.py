"""Language models in the GGUF format, as llama.cpp loads them."""
