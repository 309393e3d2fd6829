"""The quality suite: what each KV cache costs a trained model in real vLLM."""
