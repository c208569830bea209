__version__ = "2.5.0.post1+double"
