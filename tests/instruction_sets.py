"""Every instruction set of the kernels as a test's parameter, skipped where this CPU lacks it."""

import pytest

from helpers import INSTRUCTION_SETS

X86 = ("avx2", "avxvnni", "avx512", "avx512vnni", "avx512vbmi", "amx")
ARM = ("neon", "neondot", "neoni8mm")
EVERY = ("portable", *X86, *ARM)


def or_skipped(names):
    def mark(name):
        return pytest.mark.skipif(name not in INSTRUCTION_SETS, reason=f"this CPU lacks {name}")

    return [pytest.param(name, marks=mark(name)) for name in names]
