"""A time limit: it sizes the network, then the search, and then keeps the training on time."""
