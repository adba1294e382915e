"""Seeded faults: a scene (files, stores, transfers) is played through a door."""
