"""Which versions a fleet keeps and where: listing them, fetching one, and freeing the rest."""
