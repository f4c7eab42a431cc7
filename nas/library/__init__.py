"""Our networks and supernets as ordinary modules, for a loop of the user's own."""
