"""The runtimes that a file can be for: their rules, how it is written, and how it is checked."""
