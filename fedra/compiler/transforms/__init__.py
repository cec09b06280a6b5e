"""Changes to a model's graph that come before quantization."""
