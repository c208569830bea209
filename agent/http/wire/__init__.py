"""The Open Inference Protocol's requests and responses, to and from bytes. No I/O."""
