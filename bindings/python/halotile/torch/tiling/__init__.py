"""Runs a diffusers VAE on the exact engine."""
