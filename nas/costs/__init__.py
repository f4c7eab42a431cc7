"""What a network costs: its parameters and its MACs."""
