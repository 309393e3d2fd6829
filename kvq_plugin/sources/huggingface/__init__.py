"""The source that runs a model in transformers."""
