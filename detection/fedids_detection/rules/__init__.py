"""Signals, and the engine that evaluates them over sliding windows."""
