"""`perflab run`: executes notebooks, and keeps their pages in a folder with an index."""
