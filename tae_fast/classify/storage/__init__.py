"""The model folder: its format, its migrations and safe writing. It knows nothing of networks or of training."""
