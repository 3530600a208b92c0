"""Judge a voice's sound by its spectrum. A small change of pitch moves every later sample."""

import numpy as np

_FRAME, _HOP = 1024, 256


def as_heard(outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each waveform becomes the magnitudes of its short-time Fourier transform."""
    return {name: _spectrum(y) if _is_waveform(y) else y for name, y in outputs.items()}


def _is_waveform(y: np.ndarray) -> bool:
    is_long = isinstance(y, np.ndarray) and y.ndim and y.shape[-1] >= 2 * _FRAME
    return bool(is_long and y.dtype.kind == "f" and set(y.shape[1:-1]) <= {1})


def _spectrum(y: np.ndarray) -> np.ndarray:
    rows = y.reshape(-1, y.shape[-1]).astype(np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(rows, _FRAME, 1)[:, ::_HOP]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(_FRAME).astype(np.float32)))
    return magnitudes.reshape(len(rows), -1)
