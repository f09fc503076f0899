"""Results for people: one outline, drawn in the terminal or as a page."""
