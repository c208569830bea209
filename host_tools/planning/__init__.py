"""Makes a fleet match a fleet.toml. The modules, in order of use:

fleet_file  reads the file
tables      finds each table's version and devices
pruning     finds what the file leaves out
plan        puts those into one plan, with `deployment/preview`
apply       carries it out
"""
