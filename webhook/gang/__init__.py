"""The lifecycle of a group of pods, as pure functions of objects and a time."""
