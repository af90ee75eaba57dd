"""The whole generation loop as one Paddle program: writing it, and running it."""
