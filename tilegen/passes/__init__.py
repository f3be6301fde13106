"""The passes that take tile IR to thread-level TIR."""
