"""What clients remember between calls, at the driver or at the workers."""
