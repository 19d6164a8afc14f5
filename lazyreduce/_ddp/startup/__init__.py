"""This folder is put on PYTHONPATH, so it must hold nothing but `sitecustomize`."""
