"""Questions about a joint graph, its nodes and its sizes."""
