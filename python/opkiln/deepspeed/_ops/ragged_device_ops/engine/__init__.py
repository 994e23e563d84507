"""Makes FastGen's engine compute what transformers does, and refuse what it cannot."""
