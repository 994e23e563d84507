"""What `opkiln report` finds out, and concludes. Nothing here is for import."""
