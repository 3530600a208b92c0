"""Find the user's own quantizers in a captured graph, by what they compute."""
