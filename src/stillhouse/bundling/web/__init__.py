"""The web bundle: its writer, and the JavaScript files that are copied into it."""
