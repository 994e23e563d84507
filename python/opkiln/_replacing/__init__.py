"""What kernel injection and `transformers.patch` share, as both replace the modules of others."""
