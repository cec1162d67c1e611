"""Faster implementations of common layers."""
