"""`python -m qonnx_runtime` is the `qonnx` command."""

from qonnx_runtime._cli.main import main

raise SystemExit(main())
