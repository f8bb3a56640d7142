"""Memory planning: what a model needs, the fastest plan that fits, and what to try if nothing does."""
