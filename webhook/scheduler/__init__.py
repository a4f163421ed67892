"""Decides which entries start next and on which nodes, from entries, node usage and a time."""
