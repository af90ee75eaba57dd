"""When a sequence ends."""
