"""Signs a version, sends it to devices, and rolls it back. A deployment goes this way:

deploy      the command, from first step to last
bundles     builds and signs a version
upload      packs the version, puts it where the devices will look, and publishes their entries
rollout/    or does so in waves
delivery    follows each device to its outcome
rollback    takes the deployment back
"""
