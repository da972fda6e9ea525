"""What goes with a saved model: its card, its exported graph, and its encoder in another runtime."""
