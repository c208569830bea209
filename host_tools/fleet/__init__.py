"""Keys, devices and deployments. A deployment goes this way:

deployment    the command, from first step to last
selection     which devices, from the roster that `directory` keeps in step with the broker
bundles       builds and signs a version
connection/   a session with those devices
supply/       packs the version, puts it where they will look, and publishes their entries
rollout/      or does so in waves
standing      notes it for devices that join later
delivery      follows each device to its outcome
withdrawal    takes it back
"""
