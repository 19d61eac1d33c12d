"""Which plan a graph gets, for the overlay and the patches alike."""
