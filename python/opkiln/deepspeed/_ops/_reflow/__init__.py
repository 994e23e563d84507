"""What `reflow_cpu_adam` and `reflow_cpu_lion` share.

Reflow computes a step twice. The *preview* writes only the new 16-bit weights, so that they can go
to the GPU while the backward pass still runs. The *commit* follows during the next forward pass,
and writes the float32 master weights and the state.
"""
