"""The tools that edgeship is measured against."""
