"""Carries out the entries in the ledger, and keeps the installed versions whole."""
