"""One device's state: what is booted, what is mocked and counted, and what follows a failure."""
