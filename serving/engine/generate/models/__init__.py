"""The three execution paths of a causal model (tuned, general and sequential), and the KV cache."""
