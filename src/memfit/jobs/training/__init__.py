"""The parts of `train`: its flags, its inputs, and each method's plan and preparation."""
