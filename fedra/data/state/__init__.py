"""The values that clients keep between calls, which are stored at the driver or at the workers."""
