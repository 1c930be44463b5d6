"""`tae-fast serve`: a classifier behind HTTP. It needs the `serve` extra."""
