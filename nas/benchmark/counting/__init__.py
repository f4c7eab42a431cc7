"""What a step would ask of a card, counted without one: launches, bytes, and instructions of machine code."""
