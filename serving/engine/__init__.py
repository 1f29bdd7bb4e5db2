"""The built-in replica: one model, run with torch, behind OpenAI-compatible HTTP."""
