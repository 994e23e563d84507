"""The module that makes RoPE's tables, and keeps them between calls."""

import torch
from torch import Tensor

from opkiln.flash_attn.layers import _rotations


class RotaryEmbedding(torch.nn.Module):
    """Rotates queries and keys by their positions. It has nothing in its state dict.

    Args:
        dim: How many of a head's columns to rotate.
        base: Pair i turns by `base ** (-2 * i / dim)` radians from one position to the next.
        interleaved: As in `apply_rotary_emb`.
        scale_base: If given, queries grow and keys shrink with their position, as in XPos.
        device: Where to keep the frequencies.

    Raises:
        ValueError: `dim` is not even and positive.
    """

    # Models subclass this module, and use flash-attn's names for its tables and private methods.
    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        if dim <= 0 or dim % 2:
            raise ValueError(f"dim must be even and positive, not {dim}.")
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        scale = None if scale_base is None else self._compute_scale(device)
        self.register_buffer("scale", scale, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _compute_scale(self, device: torch.device | str | None) -> Tensor:
        return (self._fractions(device) + 0.4) / 1.4

    def _serves(self, seqlen: int, device: torch.device | None, dtype: torch.dtype | None) -> bool:
        table = self._cos_cached
        if table is None or seqlen > self._seq_len_cached:
            return False
        # Autograd cannot save a table that was made under inference_mode.
        is_unsavable = self.training and not torch.compiler.is_compiling() and table.is_inference()
        return table.device == device and table.dtype == dtype and not is_unsavable

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        if self._serves(seqlen, device, dtype):
            return
        # Converting the model to 16 bits has rounded the buffer, and would shift every angle.
        is_exact = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.scale_base is not None:
            growth = self._compute_scale(device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached = (cos / growth).to(dtype)
            self._sin_k_cached = (sin / growth).to(dtype)
            cos, sin = cos * growth, sin * growth
        self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates the queries and keys in place.

        Args:
            qkv: As in `apply_rotary_emb_qkv_`. With `kv`, the queries alone.
            kv: As in `apply_rotary_emb_kv_`.
            seqlen_offset: As `seqlen_offsets` in `apply_rotary_emb`.
            max_seqlen: How many positions the tables must have. By default, as many as an integer
                `seqlen_offset` needs.
            num_heads_q: As in `apply_rotary_emb_qkv_`.

        Returns:
            The rotated `qkv`, or a tuple of it and the rotated `kv`.

        Raises:
            TypeError: As in `apply_rotary_emb`.
            ValueError: As in `apply_rotary_emb`, or `seqlen_offset` is a tensor and no call has yet
                said how long the tables must be.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = seqlen_offset + qkv.size(1)
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        if cos is None or sin is None:
            raise ValueError("Pass max_seqlen with a tensor for seqlen_offset, to size the tables.")
        cos_k = cos if self._cos_k_cached is None else self._cos_k_cached
        sin_k = sin if self._sin_k_cached is None else self._sin_k_cached
        if kv is None:
            return _rotations.apply_rotary_emb_qkv_(
                qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q
            )
        return (
            _rotations.apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset),
            _rotations.apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset),
        )
