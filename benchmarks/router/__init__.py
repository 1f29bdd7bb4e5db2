"""Compares the router with vllm-router, HAProxy and LiteLLM: `python -m benchmarks.router`, on Linux."""
