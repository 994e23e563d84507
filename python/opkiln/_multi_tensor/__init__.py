"""Runs an optimizer's update rule over many tensors at once."""
