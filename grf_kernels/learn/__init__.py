"""Fits that are not forests."""
