"""Multi-tensor apply: runs an optimizer's update rule over many tensors in a few launches."""
