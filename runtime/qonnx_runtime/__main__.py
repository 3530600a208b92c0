"""`python -m qonnx_runtime` is the `qonnx` command."""

from qonnx_runtime._tools.cli import main

raise SystemExit(main())
