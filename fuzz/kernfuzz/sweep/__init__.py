"""Sweeps: a grid × seeds over named paths, with criteria between them."""
