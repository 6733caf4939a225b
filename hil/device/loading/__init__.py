"""From the files given to `load` to firmware that is held at its ready point."""
