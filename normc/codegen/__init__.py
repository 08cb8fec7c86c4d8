"""From a planned kernel to its source."""
