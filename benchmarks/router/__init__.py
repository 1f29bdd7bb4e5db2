"""The router beside vllm-router, HAProxy and LiteLLM. Run it as `python -m benchmarks.router`, on Linux."""
