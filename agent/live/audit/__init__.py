"""The audit: replays live calls on the original, and demotes a variant that loses too much."""
