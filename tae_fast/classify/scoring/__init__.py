"""From the words of a text to the scores of its labels, without torch."""
