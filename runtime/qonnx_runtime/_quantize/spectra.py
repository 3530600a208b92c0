"""Judge a voice's sound by its spectrum. A small change of pitch moves every later sample."""

import numpy as np

_FRAME, _HOP = 1024, 256
# The first frequencies of up to 80 bands on the mel scale, for about 22 kHz.
_BANDS = np.unique(np.rint(32 * (17 ** np.linspace(0, 1, 80, endpoint=False) - 1)).astype(int))


def as_heard(outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each waveform becomes its mel spectrogram."""
    return {name: _spectrum(y) if _is_waveform(y) else y for name, y in outputs.items()}


def _is_waveform(y: np.ndarray) -> bool:
    is_long = isinstance(y, np.ndarray) and y.ndim and y.shape[-1] >= 2 * _FRAME
    return bool(is_long and y.dtype.kind == "f" and set(y.shape[1:-1]) <= {1})


def _spectrum(y: np.ndarray) -> np.ndarray:
    rows = y.reshape(-1, y.shape[-1]).astype(np.float32)
    frames = np.lib.stride_tricks.sliding_window_view(rows, _FRAME, 1)[:, ::_HOP]
    powers = np.abs(np.fft.rfft(frames * np.hanning(_FRAME).astype(np.float32))) ** 2
    return np.sqrt(np.add.reduceat(powers, _BANDS, 2)).reshape(len(rows), -1)
