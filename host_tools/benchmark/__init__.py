"""`edge bench`: times models on this computer and on devices, and keeps the results."""
