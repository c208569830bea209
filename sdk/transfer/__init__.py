"""Packs files for a slow link, and downloads them so that a download can resume."""
