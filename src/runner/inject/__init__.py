"""All code that runs inside users' programs, and the one way in: `startup/sitecustomize.py`.

The program may live in another environment, where this package is not installed. So these modules import only the
standard library and torch, work on Python 3.10 and torch 2.6, and reach each other through relative imports.
"""
