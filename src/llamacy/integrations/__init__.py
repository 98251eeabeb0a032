"""Wrappers that fit llamacy into other libraries. Each needs the extra of the same name."""
