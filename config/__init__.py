"""Server settings, model configuration and the repository scan. Internal."""
