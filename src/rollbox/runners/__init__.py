"""`rollbox runners`: a fresh, confined GitHub Actions runner in each slot of a machine."""
