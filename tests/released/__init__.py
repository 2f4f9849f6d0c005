"""What c38cb05 released, which every later release must keep working."""
