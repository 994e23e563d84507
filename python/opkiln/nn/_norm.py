"""The norms. They are subclasses of torch's, so code that looks for norms by type finds them."""

import torch

from opkiln import ops


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `opkiln.ops.rms_norm`."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `opkiln.ops.layer_norm`."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


RMSNorm.__module__ = LayerNorm.__module__ = "opkiln.nn"  # Pickled models name them by this.
