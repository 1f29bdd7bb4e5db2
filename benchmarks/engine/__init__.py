"""Benchmarks of the built-in engine, against transformers, llama.cpp and sentence-transformers."""
