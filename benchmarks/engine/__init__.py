"""The built-in engine beside transformers, llama.cpp and sentence-transformers."""
