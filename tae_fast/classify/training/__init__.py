"""Recipes and the training loop. Nothing here knows of the command line."""
