"""The `compressed-tensors` target: a Hugging Face folder for transformers and vLLM."""
