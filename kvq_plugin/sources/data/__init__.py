"""Reads calibration data: a file gives records, and a record gives prompts."""
