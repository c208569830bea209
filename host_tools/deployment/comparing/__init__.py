"""Compares a new version with those that devices run, before anything is sent."""
