"""What a user needs to serve a trained model: its card, and the servers' commands."""
