"""One LSTM layer over all its steps, on a CPU."""
