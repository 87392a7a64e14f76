"""Stand-ins for a GPU: the compiler alone, the interpreter, and a driver that drops its launches."""
