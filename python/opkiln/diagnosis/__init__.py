"""Gathers the facts for `opkiln report`, and draws its findings. Nothing here is public."""
