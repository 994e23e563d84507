"""The norms. They are subclasses of torch's, so code that looks for norms by type finds them."""

import torch

from opkiln import ops


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, computed by `opkiln.ops.rms_norm`.

        output = x / sqrt(mean(x^2) + eps) * weight

    The class is a subclass of torch's, and has its constructor, parameters and state dict.

    Args:
        normalized_shape: The sizes of the input's last dimensions, which are normalized together.
            An int stands for one dimension.
        eps: Added to the mean square. None, the default, stands for float32's machine epsilon,
            2^-23, whatever the input's dtype.
        elementwise_affine: Whether the module learns a `weight` of shape `normalized_shape`, which
            starts as ones. The default is True.
        device: Where to create the parameters.
        dtype: The dtype of the parameters: float32, float16 or bfloat16. It may differ from the
            input's.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalizes the last dimensions of a tensor.

        Args:
            x: `[..., *normalized_shape]` in float32, float16 or bfloat16, on the device of the
                parameters.

        Returns:
            A tensor with the shape and dtype of `x`. Under autocast on a GPU it is float32.

        Raises:
            TypeError: `x` or a parameter is not a float32, float16 or bfloat16 tensor.
            ValueError: The shape of `x` does not end in `normalized_shape`, `x` is on another
                device than the parameters, or `eps` is negative, NaN or at least 1e38.
        """
        return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, computed by `opkiln.ops.layer_norm`.

        variance = mean((input - mean(input))^2)
        output = (input - mean(input)) / sqrt(variance + eps) * weight + bias

    The class is a subclass of torch's, and has its constructor, parameters and state dict.

    Args:
        normalized_shape: The sizes of the input's last dimensions, which are normalized together.
            An int stands for one dimension.
        eps: Added to the variance. The default is 1e-5.
        elementwise_affine: Whether the module learns a `weight` of shape `normalized_shape`, which
            starts as ones. The default is True.
        bias: Whether the module also learns a `bias` of that shape, which starts as zeros. The
            default is True, but the module has no bias without `elementwise_affine`.
        device: Where to create the parameters.
        dtype: The dtype of the parameters: float32, float16 or bfloat16. It may differ from the
            input's.
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Normalizes the last dimensions of a tensor.

        Args:
            input: `[..., *normalized_shape]` in float32, float16 or bfloat16, on the device of the
                parameters.

        Returns:
            A tensor with the shape and dtype of `input`. Under autocast on a GPU it is float32.

        Raises:
            TypeError: `input` or a parameter is not a float32, float16 or bfloat16 tensor.
            ValueError: The shape of `input` does not end in `normalized_shape`, `input` is on
                another device than the parameters, or `eps` is negative, NaN or at least 1e38.
        """
        return ops.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


RMSNorm.__module__ = LayerNorm.__module__ = "opkiln.nn"  # Pickled models name them by this.
