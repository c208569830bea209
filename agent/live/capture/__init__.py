"""Writes kept, uncertain and disagreed inputs to the folder of captures, and gives them out."""
