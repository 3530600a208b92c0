"""Ctrl-C ends a command with one line."""

import os
import signal
import subprocess
import sys

import pytest


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_an_interrupt(tmp_path):
    os.mkfifo(pipe := tmp_path / "m.onnx")
    command = [sys.executable, "-m", "qonnx_runtime", "inspect", pipe]
    # A shell starts background jobs with the signal ignored.
    process = subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with pipe.open("wb"):  # This returns once the command has started to read.
        process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1] == b"qonnx: Interrupted.\n"
    assert process.returncode == 130
