"""The core, the runtime on it, and our memory there. Knows nothing of sessions or of C's types."""
