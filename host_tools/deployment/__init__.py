"""Signs a version, sends it to devices, and rolls it back. The modules, in order of use:

deploy      the command, from first step to last
bundles     builds and signs a version
upload      packs the version, puts it where the devices will look, and publishes their entries
rollout/    or does so in waves
delivery    follows each device to its outcome
rollback    undoes the deployment
"""
