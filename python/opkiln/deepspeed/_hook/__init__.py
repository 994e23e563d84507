"""Decides when opkiln steps in for DeepSpeed's own build of an op."""
