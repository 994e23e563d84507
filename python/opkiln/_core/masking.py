"""The numbers by which attention hides keys, in the kernels and in torch's code alike."""

# No sequence is over 2^28 long, so a window of this size hides nothing.
UNBOUNDED = 2**29

# As a bias, it hides a key, but a padding token that sees only hidden keys averages them.
MASKED_SCORE = -30_000.0
