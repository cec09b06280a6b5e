"""The language: decorators, tracing, and the federated operators."""
