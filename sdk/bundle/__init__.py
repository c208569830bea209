"""The `.edge` bundle: a signed manifest and the content-addressed files that it names."""

BUNDLE_SUFFIX = ".edge"
