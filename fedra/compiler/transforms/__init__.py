"""Changes to a model's graph other than quantization. They run on the driver."""
