"""Jets and samples on the host. The ragged and lazy representations are private to it."""
