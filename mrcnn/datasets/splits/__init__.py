"""Dividing images between training and validation, and recognising those that trained a model."""
