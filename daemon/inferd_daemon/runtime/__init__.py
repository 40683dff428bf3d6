"""Opening, checking, scheduling and running models. The engine and the compiler stand on it."""
