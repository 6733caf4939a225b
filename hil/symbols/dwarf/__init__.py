"""A lazy reader of DWARF 2 to 5. It knows the format, and nothing of what hil does with it."""
