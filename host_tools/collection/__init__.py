"""`collect`: brings captures back from devices, into a folder of samples."""
