"""What a device supports. The fusions ask this, and never which device it is."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    kernels: frozenset[str]
    # Whether results must be those of a plain session on this machine's CPU. If not, the file
    # alone says what runs in integers.
    same_bits: bool = False
    # The order of onnxruntime's float sums can depend on it. 0 stands for all.
    threads: int = 0
    # The file's, which says what standard operators may be added.
    opset: int = 21
    # What its integer layers take: int8 inputs, and weights that pass int8 once their zero point
    # is taken off.
    takes_signed_codes: bool = True
    takes_wide_weights: bool = True
    # Stacked frames make a depthwise layer over three axes a grouped one, which is slower.
    takes_depthwise_volumes: bool = True
    # The kinds of dense layer for which onnxruntime's integer kernels are the faster.
    outrun: frozenset[str] = frozenset()
