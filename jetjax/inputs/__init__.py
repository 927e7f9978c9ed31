"""The inputs of a command: loading them with the user's options, and labelling their classes."""
