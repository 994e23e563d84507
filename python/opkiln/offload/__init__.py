"""Moves tensors to and from files, for DeepSpeed's NVMe offload. Nothing here is public."""
