"""Scenario files: from text to a checked Scenario, with errors that name the line, and back.

May import the rest of `scenarios`.
"""
