"""GPUs and other accelerators. Nothing here is imported until a device is asked for, or about."""
