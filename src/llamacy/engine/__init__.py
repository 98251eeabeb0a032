"""Continuous batching: requests from any number of callers share steps and a prefix cache."""
