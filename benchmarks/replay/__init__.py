"""Replays job traces through muster's scheduler on a virtual clock."""
