"""Writing a model for transformers, peft, llama.cpp and Ollama."""
