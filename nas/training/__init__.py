"""Training a fixed network, and scoring it."""
