"""The functions of the Python API. Each takes its command's arguments in order, and its flags as keywords.

The signatures are written out for editors to show. A test holds them to the options' fields.
"""
