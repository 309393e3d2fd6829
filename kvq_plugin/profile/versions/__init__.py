"""One reader for each version of the profile file.

A released reader is frozen: it spells out its own fields and tensors, and takes none from the live
classes. A new field therefore needs a new version, and cannot break a file that users have stored.
"""
