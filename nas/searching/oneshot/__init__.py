"""Search in a supernet: α and β, their gradients, and single paths."""
