"""Running a program backwards."""
