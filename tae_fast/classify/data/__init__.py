"""Files to documents, and text to tokens."""
