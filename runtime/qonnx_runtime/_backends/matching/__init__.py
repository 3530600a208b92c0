"""Find nodes in a graph, and put kernels in their place."""
