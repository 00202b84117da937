"""The `gguf` target: one file for llama.cpp."""
