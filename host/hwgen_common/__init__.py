"""What the tools and the host share: errors, atomic files, external tools and stored formats."""
