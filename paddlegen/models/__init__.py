"""The model families, one short file each. What they share is in `modeling`."""
