"""The `qonnx` command, and what each of its subcommands computes."""
