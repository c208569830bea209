"""The threads that work in an app's background."""
