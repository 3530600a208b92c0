"""Turn a model into a graph of what it does to its inputs, and a record of what it computed."""
